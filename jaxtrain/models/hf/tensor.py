"""A tensor of a Hugging Face model, and its conversion to and from our weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxtrain.models.layers.score_head import SCORE

LEAVES = {"kernel": "weight", "table": "weight", "scale": "weight", "bias": "bias"}
"""Our names for a module's weights, and theirs. Any other leaf must be named in full."""
_OTHER_TABLES = ("positions.table", SCORE)


@dataclass(frozen=True)
class Tensor:
    """One Hugging Face tensor, and the weights of ours that it holds: one, or several fused.

    With `#` in its name, it stands for one tensor for each expert, and `shape` is their stack's.
    """

    name: str
    shape: tuple[int, ...]
    parts: tuple[str, ...]
    widths: tuple[int, ...]
    """The output features of each part."""
    is_transposed: bool
    groups: int
    """How often the fused parts are interleaved along the outputs, as in QKV fused by head."""
    is_stack: bool
    """Whether its first axis is the experts'."""

    @property
    def is_per_expert(self) -> bool:
        return "#" in self.name

    @property
    def is_table(self) -> bool:
        """Whether it has a row for each token."""
        return self.parts[0].endswith(".table") and self.parts[0] not in _OTHER_TABLES

    @property
    def is_exact(self) -> bool:
        """Whether it stays float32 in a 16-bit model, since rounding would change the routing."""
        return self.parts[0].endswith(".router.bias")

    def names(self) -> list[str]:
        """Its names in the safetensors files: one, or one for each expert."""
        experts = range(self.shape[0] if self.is_per_expert else 1)
        return [self.name.replace("#", str(expert)) for expert in experts]

    def unstack(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.names(), tensor if self.is_per_expert else [tensor], strict=True))

    def split(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        """Converts the stored tensor to our weights. An embedding comes without its padding."""
        tensor = self._transposed(tensor)
        if len(self.parts) == 1:
            return {self.parts[0]: tensor}
        inputs = tensor.shape[:-1]
        ends = np.cumsum(self.widths[:-1]) // self.groups
        pieces = np.split(tensor.reshape(*inputs, self.groups, -1), ends, axis=-1)
        return {part: x.reshape(*inputs, -1) for part, x in zip(self.parts, pieces, strict=True)}

    def join(self, weights: dict[str, np.ndarray]) -> np.ndarray:
        """The inverse of `split`."""
        tensor = self.fuse([weights[part] for part in self.parts])
        return self._transposed(tensor)[: self.shape[0]]

    def fuse(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        if len(parts) == 1:
            return parts[0]
        inputs = parts[0].shape[:-1]
        pieces = [part.reshape(*inputs, self.groups, -1) for part in parts]
        return np.concatenate(pieces, axis=-1).reshape(*inputs, -1)

    def _transposed(self, tensor: np.ndarray) -> np.ndarray:
        return (tensor.mT if self.is_stack else tensor.T) if self.is_transposed else tensor
