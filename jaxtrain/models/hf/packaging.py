"""What an export must know of the pretrained files, beside the weights that were read from them."""

from dataclasses import dataclass, field, replace
from typing import Self

from jaxtrain.core.types import Json
from jaxtrain.models.hf.multimodal import OTHER_PARTS, PLAIN, nested_name

PACKAGING = "packaging.json"
"""Its file among a run's assets. A run from scratch, or of an earlier release, has none."""


@dataclass(frozen=True)
class Packaging:
    """Tensors are named here as in the text model alone."""

    names: list[str] = field(default_factory=list)
    """The text model's stored tensors; of those that each expert has, only the first's."""
    float32: list[str] = field(default_factory=list)
    """The tensors that stay in float32, when the others have fewer bits."""
    prefix: str = PLAIN
    wrapper: Json | None = None
    """The `config.json` of a multimodal model, without the text model's part."""
    others: list[str] = field(default_factory=list)
    """The tensors that are not loaded, such as SigLIP's pooling head. An export copies them."""
    base: str | None = None
    """Where `others` are: a folder, or a hub name with its commit."""
    fingerprint: str | None = None
    """That of the files in `base`."""

    def text_only(self) -> Self:
        others = [name for name in self.others if not OTHER_PARTS.fullmatch(name)]
        return replace(self, prefix=PLAIN, wrapper=None, others=others)

    def stored_name(self, name: str) -> str:
        return nested_name(name, self.prefix)


def whole_config(wrapper: Json, text: Json) -> Json:
    """The `config.json` of a multimodal model, given its text model's."""
    keys = ["dtype", "torch_dtype", "tie_word_embeddings"]
    keys += ["id2label", "label2id", "pad_token_id"] if "id2label" in text else []
    keys += ["vocab_size"] if "vocab_size" in wrapper else []  # An early LLaVA's has it twice.
    shared = {key: text[key] for key in keys if key in text}
    text = {key: value for key, value in text.items() if key != "architectures"}
    return wrapper | shared | {"text_config": text}
