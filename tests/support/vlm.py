"""Tiny vision-language models: `model.vision` sections, published folders, and pictures.

The folders are made without PyTorch, and their towers' tensors without our mapping. Every model
has patches of 4 pixels. A picture takes at most 36 patches and 16 tokens, beside its markers.
"""

import json

import jax
import numpy as np
from flax import nnx
from PIL import Image
from safetensors.numpy import save_file

from jaxtrain.models.layers.weights import named_weights
from jaxtrain.models.registry import FAMILIES
from tests.support.vocabulary import tokenizer_json

NAMES = ("qwen3_vl", "qwen3_5", "gemma3", "llava")
SIZES = ((21, 13), (9, 40), (30, 30))
"""Heights and widths that Qwen's tiny processor makes 24, 20 and 36 patches of."""
VOCAB_SIZE = 272
IMAGE_TOKEN = 265
"""The id of a picture's tokens in every folder."""

_SHAPE = {"layers": 2, "dim": 16, "heads": 2, "mlp_dim": 24, "patch": 4, "image_size": 16}
_NATIVE = {"min_pixels": 64, "max_pixels": 576}
TOWERS = {
    "qwen3_vl": _SHAPE | _NATIVE | {"tower": "qwen3_vl", "deepstack_layers": [0]},
    "siglip": _SHAPE | {"tower": "siglip"},
    "clip": _SHAPE | {"tower": "clip", "feature_layers": [-2]},
    "gemma3": _SHAPE | {"tower": "siglip", "projector": "pooled", "merge": 2, "two_way": True},
}


def section(tower="qwen3_vl", **more):
    """The override that gives a model one of `TOWERS`."""
    return f"model.vision={json.dumps(TOWERS[tower] | more)}"


def picture(seed=0, size=None):
    """A PIL picture of noise. By default the seed picks its height and width from `SIZES`."""
    shape = (*(size or SIZES[seed % len(SIZES)]), 3)
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))


def write_pictures(folder, count=3):
    """Saves `picture(0)` and those after it, and gives their names within the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        picture(seed).save(folder / f"{seed}.png")
    return [f"{seed}.png" for seed in range(count)]


def chat(pictures, question="what?", answer="the cat"):
    """Messages in which the user shows so many pictures, with a word after each."""
    shown = [{"type": "image"}, {"type": "text", "text": "and "}] * pictures
    return [
        {"role": "user", "content": [*shown, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def write_chats(folder, counts=(0, 1, 3, 1, 2, 0, 1, 1)):
    """A file of chats as TRL has them, with so many pictures each, and the pictures beside it."""
    names = write_pictures(folder, len(counts) + max(counts))
    records = [
        {"messages": chat(count, f"{at}?", f"{at + 1}"), "images": names[at : at + count]}
        for at, count in enumerate(counts)
    ]
    (path := folder / "chats.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    return path


# Qwen's shows parts in their order. Gemma's trims each text. LLaVA's puts a turn's pictures first,
# and shows nothing of a content that is a plain string.
_QWEN_TEMPLATE = r"""{% for m in messages %}{{ "<s>" ~ m.role ~ "\n" }}
{%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
  {%- if part.type == "image" or "image" in part or "image_url" in part %}
    {{- "<|vision_start|><|image_pad|><|vision_end|>" }}
  {%- elif "text" in part %}{{ part.text }}{% endif %}
{%- endfor %}{% endif %}{{ "<end>\n" }}{% endfor %}
{{- "<s>assistant\n" if add_generation_prompt }}"""
_GEMMA_TEMPLATE = r"""{{ bos_token }}{% for m in messages %}
{{- "@" ~ ("model" if m.role == "assistant" else m.role) ~ "\n" }}
{%- if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}
  {{- "<start_of_image>" if part.type == "image" else part.text | trim }}
{%- endfor %}{% endif %}{{ "<end>\n" }}{% endfor %}
{{- "@model\n" if add_generation_prompt }}"""
_LLAVA_TEMPLATE = r"""{% for m in messages %}{{ m.role | upper ~ ": " if m.role != "system" }}
{%- for part in m.content | selectattr("type", "equalto", "image") %}{{ "<image>\n" }}{% endfor %}
{%- for part in m.content | selectattr("type", "equalto", "text") %}{{ part.text ~ " " }}
{%- endfor %}{% endfor %}
{{- "ASSISTANT:" if add_generation_prompt }}"""

_TEXT = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCAB_SIZE}
_TEXT |= {"max_position_embeddings": 256}
_MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
_ENCODER = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}
_ENCODER |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 16}
_VISUAL = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
_VISUAL |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN_IDS = {"image_token_id": 265, "video_token_id": 266}
_QWEN_IDS |= {"vision_start_token_id": 267, "vision_end_token_id": 268}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 3}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 6, "linear_value_head_dim": 10, "mtp_num_hidden_layers": 0}
_WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}

CONFIGS = {
    "qwen3_vl": _QWEN_IDS
    | {
        "text_config": _TEXT | {"rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}},
        "vision_config": _VISUAL | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5": _QWEN_IDS
    | {
        "text_config": _TEXT
        | _DELTA_NET
        | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
        "vision_config": _VISUAL | {"deepstack_visual_indexes": []},
    },
    "gemma3": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": _TEXT | _WINDOWS | {"query_pre_attn_scalar": 16, "pad_token_id": None},
        "vision_config": _ENCODER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        **{"image_token_index": 265, "boi_token_index": 266, "eoi_token_index": 267},
        "mm_tokens_per_image": 4,
    },
    "llava": {
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _ENCODER | {"model_type": "clip_vision_model"},
        **{"image_token_index": 265, "image_seq_length": 16},
    },
}
"""Each one's `config.json`, less its `model_type`."""

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_PIXELS = _HALVES | {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4}
_QWEN_PIXELS |= {"size": {"shortest_edge": 64, "longest_edge": 576}}
_QWEN_PIXELS |= {"temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
_SQUARE = {"height": 16, "width": 16}
PIXELS = {
    "qwen3_vl": _QWEN_PIXELS,
    "qwen3_5": _QWEN_PIXELS,
    "gemma3": _HALVES | {"image_processor_type": "Gemma3ImageProcessor", "size": _SQUARE},
    "siglip": _HALVES | {"image_processor_type": "SiglipImageProcessor", "size": _SQUARE},
    "clip": {"image_processor_type": "CLIPImageProcessor", "crop_size": _SQUARE}
    | {"size": {"shortest_edge": 16}},
}
"""Each one's `preprocessor_config.json`. LLaVA has its tower's."""

_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
_GEMMA_TOKENS = {"image_token": "<image_soft_token>"}
_GEMMA_TOKENS |= {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}


def write(name, folder, text=None, vision=None, **settings):
    """A published folder of one of `NAMES`, with random float32 weights. Returns its tensors.

    `text`, `vision` and `settings` are added to the three levels of its `config.json`. For `llava`,
    `vision={"model_type": "siglip_vision_model"}` gives the other tower. With `_moe` after its
    name, a Qwen has the experts that `text` gives.
    """
    config = {"model_type": name} | CONFIGS[dense := name.removesuffix("_moe")] | settings
    config["text_config"] = config["text_config"] | (text or {})
    config["vision_config"] = config["vision_config"] | (vision or {})
    shapes = _text_shapes(name, config["text_config"])
    if name.startswith("qwen"):
        shapes = {k.replace("model.", "model.language_model.", 1): v for k, v in shapes.items()}
        shapes |= _prefixed("model.visual.", _visual_shapes(config["vision_config"]))
        _write_tokenizer(folder, _QWEN_TOKENS, _QWEN_TEMPLATE, eos_token="<end>")
        files = {"preprocessor_config.json": PIXELS[dense]}
        files["chat_template.json"] = {"chat_template": _QWEN_TEMPLATE}
    else:
        shapes = _prefixed("language_model.", shapes)
        shapes |= _prefixed("vision_tower.vision_model.", _encoder_shapes(config["vision_config"]))
        shapes |= _prefixed("multi_modal_projector.", _projector_shapes(config))
        files = _write_gemma_files(folder) if name == "gemma3" else _write_llava(folder, config)
    return _write_model(folder, shapes, files | {"config.json": config})


def write_tower(kind, folder, is_dual=False):
    """A bare `siglip` or `clip`, alone or as half of a dual encoder. Returns its tensors."""
    config = _ENCODER | {"model_type": f"{kind}_vision_model"}
    shapes = _prefixed("vision_model.", _encoder_shapes(config))
    if is_dual:
        config = {"model_type": kind, "vision_config": config, "text_config": {"hidden_size": 8}}
        shapes |= {"logit_scale": (1,), "text_model.final_layer_norm.weight": (8,)}
    files = {"config.json": config, "preprocessor_config.json": PIXELS[kind]}
    return _write_model(folder, shapes, files)


def _write_model(folder, shapes, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, tree in files.items():
        (folder / name).write_text(json.dumps(tree))
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        tensors[name] = rng.normal(is_scale, 0.1, shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def _write_gemma_files(folder):
    _write_tokenizer(folder, _GEMMA_TOKENS, _GEMMA_TEMPLATE, before=["<s>"])
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    return {
        "preprocessor_config.json": PIXELS["gemma3"],
        "processor_config.json": processor,
        "chat_template.json": {"chat_template": _GEMMA_TEMPLATE},
    }


def _write_llava(folder, config):
    """As in LLaVA 1.5, the template is the processor's, and the tokenizer has none."""
    _write_tokenizer(folder, {"image_token": "<image>"}, None, before=["<s>"])
    kind = config["vision_config"]["model_type"].partition("_")[0]
    strategy = config.get("vision_feature_select_strategy", "default")
    processor = {"processor_class": "LlavaProcessor", "image_token": "<image>", "patch_size": 4}
    processor |= {"num_additional_image_tokens": int(kind == "clip")}
    return {
        "preprocessor_config.json": PIXELS[kind],
        "processor_config.json": processor | {"vision_feature_select_strategy": strategy},
        "chat_template.json": {"chat_template": _LLAVA_TEMPLATE},
    }


def _write_tokenizer(folder, tokens, template, before=(), **settings):
    spec = tokenizer_json("byte level", before)
    like = spec["added_tokens"][0]
    for at, text in enumerate(tokens.values(), IMAGE_TOKEN):
        spec["added_tokens"].append(like | {"id": at, "content": text})
    usual = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    usual |= {"extra_special_tokens": tokens} | ({"chat_template": template} if template else {})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))


def _prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def _layers(linear=(), norms=()):
    """The shapes of linear layers, given their outputs and inputs, and of norms, with biases."""
    weights = dict(linear) | {name: (size,) for name, size in dict(norms).items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def _text_shapes(name, text):
    kind = text.get("model_type", f"{name}_text")
    family = next(each for each in FAMILIES if hasattr(each, "hf") and each.hf.model_type == kind)
    model = family.model_validate(family.hf.read(text, ["rope_parameters"]))
    weights = named_weights(jax.eval_shape(lambda: model.build(nnx.Rngs(0))))
    return {
        each: tensor.shape[tensor.is_per_expert :]
        for tensor in model.hf.tensors(model, weights)
        for each in tensor.names()
    }


def _visual_shapes(config):
    block = {"attn.qkv": (48, 16), "attn.proj": (16, 16)}
    block = _layers(block | {"mlp.linear_fc1": (24, 16), "mlp.linear_fc2": (16, 24)})
    block |= _layers(norms={"norm1": 16, "norm2": 16})
    merger = {"linear_fc1": (64, 64), "linear_fc2": (32, 64)}
    shapes = _layers({"patch_embed.proj": (16, 3, 2, 4, 4)}) | {"pos_embed.weight": (16, 16)}
    for layer in range(config["depth"]):
        shapes |= _prefixed(f"blocks.{layer}.", block)
    for at in range(len(config["deepstack_visual_indexes"])):
        shapes |= _prefixed(f"deepstack_merger_list.{at}.", _layers(merger, {"norm": 64}))
    return shapes | _prefixed("merger.", _layers(merger, {"norm": 16}))


def _encoder_shapes(config):
    is_clip, mlp = "clip" in config["model_type"], {"mlp.fc1": (24, 16), "mlp.fc2": (16, 24)}
    block = {f"self_attn.{part}_proj": (16, 16) for part in ("q", "k", "v", "out")}
    block = _layers(block | mlp, {"layer_norm1": 16, "layer_norm2": 16})
    shapes = _layers({"embeddings.patch_embedding": (16, 3, 4, 4)}, {"post_layernorm": 16})
    shapes["embeddings.position_embedding.weight"] = (16 + is_clip, 16)
    for layer in range(config["num_hidden_layers"]):
        shapes |= _prefixed(f"encoder.layers.{layer}.", block)
    if is_clip:
        del shapes["embeddings.patch_embedding.bias"]
        shapes |= {"embeddings.class_embedding": (16,)} | _layers(norms={"pre_layrnorm": 16})
    elif config.get("vision_use_head", True):
        head = _layers(mlp | {"attention.out_proj": (16, 16)}, {"layernorm": 16})
        head |= {"attention.in_proj_weight": (48, 16), "attention.in_proj_bias": (48,)}
        shapes |= _prefixed("head.", head | {"probe": (1, 1, 16)})
    return shapes


def _projector_shapes(config):
    if config["model_type"] == "gemma3":
        return {"mm_input_projection_weight": (16, 32), "mm_soft_emb_norm.weight": (16,)}
    inputs = 16 * np.size(config.get("vision_feature_layer", -2))
    shapes = _layers({"linear_1": (32, inputs), "linear_2": (32, 32)})
    has_bias = config.get("multimodal_projector_bias", True)
    return {name: shape for name, shape in shapes.items() if has_bias or "bias" not in name}
