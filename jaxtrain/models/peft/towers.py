"""How PEFT's adapters name the modules of a vision tower and its projector."""

import re
from collections.abc import Iterable

from jaxtrain.core.patterns import PROJECTOR, TEXT, part_of
from jaxtrain.models.hf.tensor import Tensor
from jaxtrain.models.hf.towers import module_name

_PART = re.compile(r"model\.(visual|vision_tower|multi_modal_projector)\.")
_PROJECTOR = re.compile(r".*?(multi_modal_projector|merger|merger_list\.\d+)(?=\.)")


def sees_pictures(tensor: Tensor) -> bool:
    """Whether a tensor is the tower's or the projector's."""
    return part_of(tensor.parts[0]) != TEXT


def is_of_projector(tensor: Tensor) -> bool:
    return part_of(tensor.parts[0]) == PROJECTOR


def projector_module(name: str) -> str:
    """The module that PEFT saves whole, for one of the projector's tensors."""
    found = _PROJECTOR.match(module_name(name))
    assert found
    return found[0]


def is_never_run(name: str) -> bool:
    """Whether a tensor is in SigLIP's pooling head, which no vision-language model reads."""
    return module_name(name).startswith("model.vision_tower.head.")


class Spellings:
    """An adapter's names for the tower and the projector, which differ by transformers' version."""

    def __init__(self, names: Iterable[str]) -> None:
        self._starts: dict[str, str] = {}
        for name in names:
            if found := _PART.match(usual := module_name(name)):
                self._starts[found[0]] = name.removesuffix(usual[found.end() :])

    def of(self, name: str) -> str | None:
        """The adapter's name for a tensor, or None if it has nothing in that part."""
        found = _PART.match(usual := module_name(name))
        start = self._starts.get(found[0]) if found else None
        return start + usual[found.end() :] if found and start else None
