"""A PEFT adapter as a config: what it brings, what is refused, and a run that goes on from it."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jaxtrain
from jaxtrain import UserError
from jaxtrain.config.asked import asked_tree
from jaxtrain.config.build import unsharded_state
from jaxtrain.core.errors import OtherRun
from jaxtrain.models.peft.weights import open_weights
from jaxtrain.run.assets import write_assets
from jaxtrain.run.load_model import open_model
from jaxtrain.run.run_dir import RunFolder
from tests.support import adapters, exported, published, tiny, vlm, vocabulary


@pytest.fixture
def base(tmp_path):
    exported.write(tmp_path / "base")
    return tmp_path / "base"


def config(adapter, *overrides):
    return tiny.config("model=null", f"model.pretrained={adapter}", *overrides)


def test_an_adapter_brings_its_base_its_settings_and_its_tokenizer(base, tmp_path):
    adapter = tmp_path / "adapter"
    adapters.write(adapter, base, lora_dropout=0.25, alpha_pattern={"q_proj": 5}, later_field=None)
    vocabulary.write_tokenizer(base)
    found = config(adapter)
    assert (found.pretrained, found.lora.init) == (str(base), str(adapter))
    assert (found.lora.rank, found.lora.alpha, found.lora.dropout) == (2, 3, 0.25)
    assert found.lora.alphas == {"blocks.0.attention.q": 5}
    assert (found.data.tokenizer, found.data.chat_template) == (str(base), None)
    assert jaxtrain.load_config(asked_tree(found)) == found
    assert config(
        base, f"lora={{init: {adapter}, rank: 2, targets: [q, down]}}"
    ) == found.model_copy(update={"lora": found.lora.model_copy(update={"targets": ("q", "down")})})
    assert config(adapter, "train.objective=dpo").lora.dropout == 0

    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert config(adapter).data.chat_template == str(adapter / "chat_template.jinja")
    vocabulary.write_tokenizer(adapter, "metaspace")
    assert open_model(str(adapter), [], ()).config.data.tokenizer == str(adapter)

    (adapter / "generation_config.json").write_text('{"eos_token_id": [1, 9]}')
    run, arrays = RunFolder(tmp_path / "run"), SimpleNamespace(tokenizer=None)
    write_assets(run, config(adapter), arrays, None)
    for name in ("tokenizer.json", "generation_config.json"):
        ours, theirs = (json.loads((each / name).read_text()) for each in (run.assets, adapter))
        assert all(
            ours[key] == theirs[key] for key in ("normalizer", "eos_token_id") if key in theirs
        )


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_one_of_a_model_with_a_vision_tower_adapts_its_text_part(prefix, base, tmp_path):
    tensors = adapters.write(adapter := tmp_path / "adapter", base)
    expected, path = config(adapter), adapter / "adapter_config.json"
    targets = {"target_modules": r"(?i).*(language|vision).*\.(Q|down)_proj"}
    path.write_text(json.dumps(json.loads(path.read_text()) | targets))
    tensors = {k.replace("model.layers", f"{prefix}layers"): v for k, v in tensors.items()}
    adapters.save(adapter, tensors | {f"{adapters.PREFIX}vision_tower.q_proj.lora_A.weight": [1]})
    assert config(adapter) == expected


def test_a_base_that_has_moved_can_be_named(base, tmp_path):
    adapters.write(adapter := tmp_path / "adapter", base)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"base model of .* cannot be read.*model.pretrained=BASE"):
        open_model(str(adapter), [], ())
    assert open_model(str(adapter), [f"model.pretrained={moved}"], ()).config.lora.rank == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "TOKEN_CLS"}, "task_type='TOKEN_CLS'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"later_field": "on"}, "later_field='on'"),
        ({"target_modules": "q_proj)|(k_proj"}, "no regular expression"),
        ({"target_modules": ["q_proj"]}, r"2 tensor\(s\) that nothing reads, such as .*down_proj"),
        ({"layers_to_transform": 1}, r"4 tensor\(s\) that nothing reads"),
        ({"use_dora": True}, "has no tensor .*lora_magnitude_vector"),
        ({"modules_to_save": ["norm"]}, "has no tensor base_model.model.model.norm.weight"),
        ({"trainable_token_indices": [3]}, "has no tensor .*trainable_tokens_delta"),
        ({"rank_pattern": {"q_proj": 3}}, r"lora_A.weight as F32 \(2, 32\).* floats \(3, 32\)"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields, message, base, tmp_path):
    adapters.write(adapter := tmp_path / "adapter", base)
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(UserError, match=message):
        config(adapter)


def test_another_prefix_a_pickle_and_other_settings_are_refused(base, tmp_path):
    tensors = adapters.write(adapter := tmp_path / "adapter", base)
    for key in ("lora.rank=16", "lora.targets=q", "lora.dora=true", "lora.ranks={q: 3}"):
        with pytest.raises(UserError, match=f"{key.partition('=')[0]}=.*, and {adapter} has"):
            config(adapter, key)
    adapters.save(adapter, {k.removeprefix("base_model."): v for k, v in tensors.items()})
    with pytest.raises(UserError, match=r"such as model\.model\.layers.* no tensor base_model\."):
        config(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(UserError, match=r"adapter_model\.bin, is never read"):
        config(adapter)


def test_targets_that_take_more_than_the_adapter_has_are_refused(tmp_path):
    exported.write(base := tmp_path / "base", "model.family=mixtral", "model.experts=2")
    adapters.write(adapter := tmp_path / "adapter", base, [f"{each}_proj" for each in "qkvo"])
    assert config(adapter, "lora.targets=attention").lora.targets == ("attention",)
    for more in ("blocks", "[attention, 'outp*']"):
        with pytest.raises(UserError, match=f"lora.targets=.*, and {adapter} has"):
            config(adapter, f"lora.targets={more}")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dora"])
@pytest.mark.sweep("dora")
def test_an_adapter_scores_as_its_merged_export(case, base, tmp_path, succeed):
    adapters.write(tmp_path / "adapter", base, use_dora=case == "dora")
    succeed("export", tmp_path / "adapter", tmp_path / "merged")
    tiny.write_corpus(text := tmp_path / "text.jsonl")
    scoring = ("data.tokenizer=bytes", f"data.eval={text}", "data.seq_len=16", "--json")
    adapted, merged, plain = (
        json.loads(succeed("eval", tmp_path / name, *scoring))["loss"]
        for name in ("adapter", "merged", "base")
    )
    assert abs(adapted - merged) < 1e-5 < 1e-3 < abs(adapted - plain)


@pytest.mark.slow
def test_dpo_goes_on_from_an_adapter_which_is_its_reference(base, tmp_path, succeed, monkeypatch):
    def fetch(name, revision, file, if_cached):
        return path if (path := adapter / file).exists() else None

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxtrain.core.hub._fetch", fetch)
    adapter, run = tmp_path / "adapter", tmp_path / "run"
    before = adapters.write(adapter, base, ["q_proj"], use_dora=True, lora_dropout=0.5)
    more = ("model.pretrained=name", "train.steps=3", "optimizer.lr=1e-3")
    settings = tiny.tuning_settings(tmp_path, *more, pairs=True)
    tiny.train(settings)
    margins = tiny.metric(run, "margin")
    assert abs(margins[0]) < 1e-6 < 1e-4 < margins[-1]

    succeed("export", run, tmp_path / "out", "--adapter")
    after = published.tensors(tmp_path / "out")
    assert after.keys() == before.keys()
    assert all(1e-4 < np.abs(after[name] - before[name]).max() < 4e-3 for name in before)

    def fingerprint():
        found = tiny.config(*settings)
        shapes = unsharded_state(found).shapes.weights
        return open_weights(found.model, found.lora, shapes).fingerprint()

    first = fingerprint()  # By which hosts compare their copies.
    adapters.write(adapter, base, ["q_proj"], seed=1, use_dora=True, lora_dropout=0.5)
    assert fingerprint() != first
    with pytest.raises(OtherRun, match="began from other weights than the adapter"):
        tiny.train(settings)
    longer = [*settings, "train.steps=4"]
    with jaxtrain.open_run(tiny.config(*longer)):  # An upload ends no run that is under way.
        pass
    Path("name").symlink_to(adapter)
    with pytest.raises(OtherRun, match="began from other weights than the adapter"):
        tiny.train(longer)
    adapters.write(adapter, base, ["q_proj"], use_dora=True, lora_alpha=5)
    with pytest.raises(OtherRun, match=r"has lora\.alpha=5\.0, from the adapter name"):
        tiny.train(longer)


def test_one_with_older_names_adapts_the_tower_unless_it_leaves_that_as_it_is(tmp_path):
    """The files of LLaVA have the names that the modules had in transformers 4."""
    vlm.write("llava", tmp_path / "base")
    tensors = adapters.write(tmp_path / "adapter", tmp_path / "base", ["q_proj"])

    def targets():
        return {*tiny.config("model=null", f"lora.init={tmp_path / 'adapter'}").lora.targets}

    assert targets() == {"blocks.*.attention.q", "tower.layers.*.attention.q"}
    unchanged = {k: 0 * x for k, x in tensors.items() if "vision" in k and "lora_B" in k}
    adapters.save(tmp_path / "adapter", tensors | unchanged)
    assert targets() == {"blocks.*.attention.q"}
