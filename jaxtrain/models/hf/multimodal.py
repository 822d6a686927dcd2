"""How a multimodal model names the tensors of its text model, and what else it holds."""

import re

TEXT_ONLY = "vision_config"
"""In `model.ignore`, it asks for the text model without the rest."""
PLAIN = "model."
"""How the names of a text model's tensors begin when it stands alone."""
OTHER_PARTS = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|audio_tower|multi_modal_projector"
    r"|embed_vision|embed_audio)\..*"
)
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
TIED_BY_DEFAULT = ("gemma3", "gemma4", "mistral3")
UNREAD_KEYS = {"gemma3": ("final_logit_softcapping",)}
"""By `model_type`, the text model's settings that transformers' multimodal class does not apply."""

_SEVEN_BILLION = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
DEFAULT_SIZES = {
    "llama": _SEVEN_BILLION | {"intermediate_size": 11008, "vocab_size": 32000},
    "mistral": _SEVEN_BILLION | {"intermediate_size": 14336, "vocab_size": 32000},
    "qwen2": _SEVEN_BILLION | {"intermediate_size": 22016, "vocab_size": 151936},
}
"""transformers' defaults, by `model_type`, which the `text_config` of an older LLaVA leaves out."""

_NESTED = re.compile(r"(model\.)?language_model\.(model\.)?")


def text_name(name: str) -> str:
    """The name that a tensor or a module would have in the text model alone."""
    if not (found := _NESTED.match(name)):
        return name
    rest = name[found.end() :]
    return rest if rest.startswith("lm_head") else PLAIN + rest


def prefix_among(names: list[str]) -> str:
    """What stands for `PLAIN` in these names."""
    found = (_NESTED.match(name) for name in names if "lm_head" not in name)
    return next((each[0] for each in found if each), PLAIN)


def nested_name(name: str, prefix: str) -> str:
    """The inverse of `text_name`."""
    if name.startswith(PLAIN) and not OTHER_PARTS.fullmatch(name):
        return prefix + name.removeprefix(PLAIN)
    is_inside = name.startswith("lm_head") and prefix.startswith("language_model.")
    return f"language_model.{name}" if is_inside else name


def module_prefix(model_type: str) -> str:
    """The prefix among transformers' modules, which adapters go by. Files may have an older one."""
    return "language_model.model." if model_type == "llama4" else "model.language_model."
