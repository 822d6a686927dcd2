"""The runs with LoRA that a PEFT adapter cannot hold, as far as their first step shows."""

from collections.abc import Collection

from jaxtrain.core.patterns import PROJECTOR, part_of
from jaxtrain.core.types import PyTree
from jaxtrain.models.families.base import Family
from jaxtrain.models.hf.multimodal import TEXT_ONLY
from jaxtrain.models.layers.score_head import SCORE
from jaxtrain.models.lora import is_adapter
from jaxtrain.models.peft.adapter import layer_of

MERGE = "export it merged, without --adapter"
STAGED = "trained_by"
"""In the record of a run's first weights: an earlier stage, which has changed them."""


def why_no_adapter(
    model: Family, weights: dict[str, PyTree], trained: Collection[str]
) -> str | None:
    """What PEFT cannot hold of the `trained` weights and what to do instead, or None."""
    if model.vision and model.vision.pretrained:
        return f"{model.pretrained} lacks the tower of model.vision.pretrained; {MERGE}"
    whole = [name for name in trained if not is_adapter(name) and name != SCORE]
    # PEFT saves a module whole, or adapts it.
    if model.vision and not any(is_adapter(k) and part_of(k) == PROJECTOR for k in weights):
        whole = [name for name in whole if part_of(name) != PROJECTOR]
    if whole:
        return f"{whole[0]} is trained too, which an adapter cannot hold; {MERGE}"
    if any(".experts." in name for name in trained):
        return (
            "experts are adapted, whose tensors differ between versions of transformers; "
            f"{MERGE}, or train with lora.targets=attention"
        )
    if any(name.startswith("mtp.") for name in trained):
        return (
            f"multi-token prediction is trained, which transformers has no modules for; {MERGE}, "
            "or train with model.mtp_loss=0"
        )
    adapted, tensors = (
        {k.partition(".adapter.")[0] for k in trained},
        model.hf.tensors(model, weights),
    )
    theirs = [each.name for each in tensors if adapted & {*map(layer_of, each.parts)}]
    if any(name.endswith(".mm_input_projection_weight") for name in theirs):
        return (
            f"PEFT cannot adapt Gemma's projector, which is no module; {MERGE}, or train it in "
            "full with lora.also_train=projector"
        )
    if any(name.endswith(".mixer.out_proj.weight") for name in theirs):
        return (
            f"PEFT cannot adapt Mamba's output projection; {MERGE}, or train with "
            "'lora.targets=[q, k, v, gate]'"
        )
    heads = ("output.", "embedding.adapter.") if model.has_tied_head else "output."
    has_head = any(is_adapter(name) and name.startswith(heads) for name in weights)
    if has_head and model.hf.modules["output"] != "lm_head":
        # PEFT would drop an adapter under the other name, with no more than a warning.
        return f"versions of transformers name {model.family}'s head differently; {MERGE}"
    if TEXT_ONLY in model.ignore:
        return f"only the text part of {model.pretrained} is loaded; {MERGE}"
    return None
