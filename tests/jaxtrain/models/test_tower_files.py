"""`model.vision` from the files that published models have, and the weights of a joined tower."""

import json
import re

import jax
import numpy as np
import pytest

from jaxtrain.core.errors import UserError
from jaxtrain.export.model import export_model
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.models.pretrained import overridden_keys, read_config, why_no_pictures
from jaxtrain.models.pretrained_weights import PretrainedWeights
from jaxtrain.run.assets import load_pretrained
from jaxtrain.run.load_model import open_model
from tests.support import exported, quantised, tiny, vlm

PIXELS = "preprocessor_config.json"
SIGLIP = {"model_type": "siglip_vision_model"}


def write_files(folder, config, pixels):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / PIXELS).write_text(json.dumps(pixels))
    return str(folder)


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def model_of(folder, *overrides):
    return tiny.config("model=null", f"model.pretrained={folder}", *overrides).model


def test_an_early_llava_leans_on_the_defaults_of_transformers(tmp_path):
    text = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 32064}
    tower = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096}
    tower |= {"num_attention_heads": 16, "num_hidden_layers": 24, "projection_dim": 768}
    tower |= {"image_size": 336, "patch_size": 14, "vocab_size": 32000}
    config = {"model_type": "llava", "text_config": text, "vision_config": tower}
    pixels = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 336, "crop_size": 336}
    model = read_config(write_files(tmp_path, config | {"ignore_index": -100}, pixels))
    assert (model.family, model.layers, model.dim, model.mlp_dim) == ("llama", 32, 4096, 11008)
    vision, form = model.vision, model.vision.picture_format()
    assert (vision.activation, vision.norm_eps, vision.depth) == ("quick_gelu", 1e-5, 23)
    assert (form.resize, form.token, form.tokens(form.grid(480, 640).patches)) == (
        "crop",
        32000,
        576,
    )
    assert vision.mean[0] == 0.48145466


def test_qwen3_vl_and_gemma3_are_read_as_transformers_4_wrote_them(tmp_path):
    rope = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    text = {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32}
    text |= {"intermediate_size": 6144, "vocab_size": 151936, "num_key_value_heads": 4}
    text |= {"head_dim": 128, "rope_scaling": rope, "rope_theta": 5000000, "num_experts": 128}
    text |= {"norm_topk_prob": True, "mlp_only_layers": [], "moe_intermediate_size": 768}
    config = {"model_type": "qwen3_vl_moe", "text_config": text, "tie_word_embeddings": False}
    config |= {"vision_config": {"model_type": "qwen3_vl_moe", "out_hidden_size": 2048}}
    pixels = {"size": {"longest_edge": 4096**2, "shortest_edge": 65536}, "patch_size": 16}
    model = read_config(write_files(tmp_path, config, pixels | {"crop_size": None}))
    assert model.has_multi_axis_rope and not model.tie_embeddings and not model.why_not_exported()
    assert (model.vision.image_size, model.vision.deepstack_layers) == (768, (8, 16, 24))
    assert model.hf.write(model)["rope_scaling"] == rope

    tower = SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "vision_use_head": False}
    config = {
        "model_type": "gemma3",
        "vision_config": tower | {"image_size": 896, "patch_size": 14},
    }
    pixels = {"size": {"height": 896, "width": 896}, "do_pan_and_scan": None, "resample": 2}
    form = read_config(write_files(tmp_path, config, pixels)).vision.picture_format()
    assert (form.tokens(form.grid(1, 1).patches), form.token) == (256, 262144)


@pytest.mark.parametrize(
    ("name", "pixels", "expected"),
    [
        (
            "qwen3_vl",
            {"min_pixels": 128, "max_pixels": None},
            {"min_pixels": 128, "max_pixels": 576},
        ),
        ("qwen3_5", {"do_normalize": False}, {"mean": [0.0] * 3, "std": [1.0] * 3}),
        ("gemma3", {"do_pan_and_scan": None, "size": 16}, {"resize": "stretch"}),
        ("llava", {"do_pad": True}, {"resize": "crop"}),
        (
            "llava",
            {"do_pad": True, "image_processor_type": "LlavaImageProcessor"},
            {"resize": "pad"},
        ),
        ("llava", {"size": {"height": 16, "width": 16}}, {"resize": "stretch"}),
    ],
)
def test_the_processors_settings_are_read_from_either_file(name, pixels, expected, tmp_path):
    vlm.write(name, tmp_path)
    inside = json.loads((tmp_path / PIXELS).read_text()) | pixels
    change(tmp_path / PIXELS, **pixels)
    found = read_config(str(tmp_path)).vision.model_dump()
    assert found | expected == found
    change(tmp_path / PIXELS, resample=0)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": inside}))
    assert read_config(str(tmp_path)).vision.model_dump() == found


@pytest.mark.parametrize(
    ("name", "file", "settings", "cause"),
    [
        ("gemma3", PIXELS, {"do_pan_and_scan": True}, "do_pan_and_scan=True"),
        ("gemma3", PIXELS, {"do_rescale": False}, "do_rescale=False"),
        ("gemma3", PIXELS, {"image_std": [0, 1, 1]}, "bad model.vision.std"),
        ("gemma3", "config.json", {"mm_tokens_per_image": 9}, "mm_tokens_per_image=9"),
        ("llava", PIXELS, {"size": {"shortest_edge": 20}}, "size={'shortest_edge': 20}"),
        ("llava", PIXELS, {"image_processor_type": "LlavaNextImageProcessor"}, "LlavaNext"),
        ("llava", "config.json", {"vision_config": {"model_type": "pixtral"}}, "pixtral"),
        ("qwen3_vl", PIXELS, {"merge_size": 1}, "merge_size=1, and the tower has 2"),
        ("qwen3_vl", PIXELS, None, f"no {PIXELS}"),
    ],
)
def test_a_tower_that_cannot_be_honoured_leaves_a_text_model_and_the_reason(
    name, file, settings, cause, tmp_path, succeed
):
    vlm.write(name, base := tmp_path / "base")
    assert why_no_pictures(model_of(base)) is None
    change(base / file, **settings) if settings else (base / file).unlink()
    assert (model := model_of(base)).vision is None and cause in why_no_pictures(model)
    with pytest.raises(UserError, match=r"model.vision is set, and the tower"):
        model_of(base, "model.vision.resample=box")
    succeed("export", base, out := tmp_path / "out")
    assert quantised.bits(out) == quantised.bits(base)
    if "do_pan_and_scan" in cause:
        assert "model.ignore=do_pan_and_scan" in why_no_pictures(model)
        succeed("export", base, out := tmp_path / "plain", "model.ignore=do_pan_and_scan")
        assert read_config(str(out)).vision.two_way


def test_given_keys_are_merged_and_exported_unless_the_weights_depend_on_them(tmp_path, succeed):
    vlm.write("qwen3_vl", base := tmp_path / "base")
    for given in ("model.vision.max_pixels=256", "model.vision={max_pixels: 256}"):
        assert overridden_keys(model_of(base, given), str(base)) == {"vision.max_pixels": 576}
    assert model_of(base, "model.vision.max_pixels=32").vision.min_pixels == 32
    for key in ("heads=1", "merge=1", "image_size=32", "deepstack_layers=[0, 1]"):
        with pytest.raises(UserError, match=f"model.vision.{key.partition('=')[0]}.* remove that"):
            model_of(base, f"model.vision.{key}")

    export_model(open_model(str(base), [given], ()), str(out := tmp_path / "out"), None)
    assert json.loads((out / PIXELS).read_text())["size"]["longest_edge"] == 256
    assert read_config(str(out)).vision.model_dump() == model_of(base, given).vision.model_dump()
    succeed("export", base, text := tmp_path / "text", "model.ignore=vision_config")
    assert read_config(str(text)).family == "qwen3" and not (text / PIXELS).exists()
    joined = model_of(text, "model.family=qwen3_vl", f"model.vision.pretrained={base}")
    assert joined.has_multi_axis_rope and joined.why_not_exported() is None
    assert joined.vision.deepstack_layers == (0,)


def test_an_export_leaves_the_processor_no_stale_template_or_size(tmp_path):
    vlm.write("llava", base := tmp_path / "base", vocab_size=1)
    change(base / "processor_config.json", chat_template="stale")
    (template := tmp_path / "own.jinja").write_text("own:{{ messages[0].content }}")
    saved = open_model(str(base), [f"data.chat_template={template}"], ["data.*"])
    export_model(saved, str(out := tmp_path / "out"), None)
    assert (out / "chat_template.jinja").read_text().endswith(template.read_text())
    settings = json.loads((out / "processor_config.json").read_text())
    assert "chat_template" not in settings and settings["patch_size"] == 4
    assert not (out / "chat_template.json").exists()
    assert json.loads((out / "config.json").read_text())["vocab_size"] == vlm.VOCAB_SIZE


@pytest.mark.parametrize("start", ["model.vision_tower.", "model.vision_tower.vision_model."])
def test_newer_names_and_siglips_pooling_head_come_back(start, tmp_path, succeed):
    tensors = vlm.write("llava", base := tmp_path / "base", vision=SIGLIP)
    names = {"vision_tower.vision_model.": start, "multi_modal": "model.multi_modal"}
    names |= {"language_model.model.": "model.language_model.", "language_model.lm": "lm"}
    for old, new in names.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    quantised.rewrite(base, tensors)
    succeed("export", base, out := tmp_path / "out")
    assert f"{start}head.probe" in tensors and quantised.bits(out) == quantised.bits(base)
    assert read_config(str(out)).vision.tower == "siglip"


def test_experts_are_read_whichever_way_round_they_are_stored(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    tensors, found = vlm.write("qwen3_vl_moe", tmp_path, text=experts), []
    for _ in range(2):
        step = tiny.step("model=null", f"model.pretrained={tmp_path}", "mesh.expert=2", devices=2)
        found.append(PretrainedWeights(model_of(tmp_path), step.shapes.weights).load())
        quantised.rewrite(tmp_path, {k: x.mT if "experts" in k else x for k, x in tensors.items()})
    jax.tree.map(np.testing.assert_array_equal, *found)


@pytest.mark.parametrize("source", ["siglip", "clip", "gemma3", "qwen3_vl"])
def test_a_joined_tower_brings_its_weights_sharded_and_no_projector(source, tmp_path):
    folder, text = tmp_path / "tower", ()
    if source in vlm.NAMES:
        tensors = vlm.write(source, folder)
    else:
        tensors = vlm.write_tower(source, folder, is_dual=source == "clip")
    if source == "siglip":
        exported.write(tmp_path / "text")
        text = ("model=null", f"model.pretrained={tmp_path / 'text'}")
    elif source == "clip":  # It takes the place of the model's own.
        vlm.write("llava", tmp_path / "text", vision=SIGLIP)
        text = ("model=null", f"model.pretrained={tmp_path / 'text'}")
    settings = (*text, f"model.vision.pretrained={folder}", "mesh.tensor=2")
    config, shapes = tiny.config(*settings), tiny.step(*settings, devices=8).shapes.weights
    weights = load_pretrained(config, shapes)[0]
    parts = (
        "tower",
        *({name.partition(".")[0] for name in shapes} - {"projector"} if text else ()),
    )
    assert weights.keys() == {name for name in shapes if name.startswith(parts)}
    (theirs,) = (
        x
        for name, x in tensors.items()
        if name.endswith(("1.mlp.fc1.weight", "1.mlp.linear_fc1.weight"))
    )
    np.testing.assert_array_equal(ours := weights["tower.layers.1.mlp.up.kernel"], theirs.T)
    assert not ours.sharding.is_fully_replicated
    assert (config.model.why_not_exported() is None) == (source != "qwen3_vl")
    with pytest.raises(UserError, match=r"model.vision.dim=32, and .* has 16"):
        tiny.config(*settings, "model.vision.dim=32")


@pytest.mark.parametrize(
    ("family", "tower", "keys", "reason"),
    [
        ("llama", "qwen3_vl", {}, "no architecture with a llama text model.* Its choices are"),
        ("llama", "siglip", {"two_way": True}, "llava cannot have model.vision.two_way=true"),
        ("llama", "siglip", {"merge": 2}, "model.vision.merge=2, only 1"),
        ("gpt2", "clip", {}, "a gpt2 text model"),
        ("qwen3_5", "qwen3_vl", {}, r"deepstack_layers=\[0\], only \[\]"),
        ("qwen3_vl", "qwen3_vl", {"norm_eps": 0.1}, "model.vision.norm_eps=0.1"),
        ("gemma3", "gemma3", {}, "without Gemma's markers"),
    ],
)
def test_what_no_architecture_holds_is_refused_by_name(family, tower, keys, reason):
    settings = (f"model.family={family}", "model.kv_heads=4", vlm.section(tower, **keys))
    assert re.search(reason, tiny.config(*settings).model.why_not_exported())


def test_a_model_in_fp8_keeps_its_codes_beside_its_tower(tmp_path, succeed):
    vlm.write("qwen3_5", base := tmp_path / "base")
    quantised.fp8(base, [4, 4], r".*language_model.*mlp.*_proj\.weight")
    succeed("export", base, out := tmp_path / "out")
    assert quantised.bits(out) == quantised.bits(base) and read_config(str(out)).vision
    settings = ("model=null", f"model.pretrained={base}", "lora.rank=2")
    weights = load_pretrained(tiny.config(*settings), tiny.step(*settings).shapes.weights)[0]
    assert is_packed(weights["blocks.0.mlp.up.kernel"])
    assert not is_packed(weights["tower.layers.0.mlp.up.kernel"])
