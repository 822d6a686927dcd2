"""Loads a pretrained model with a PEFT adapter on it."""

import hashlib
from functools import cached_property

import jax
import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.types import Json, Shape
from jaxtrain.models.families.base import Family
from jaxtrain.models.hf.classifier import SCORE_TENSOR
from jaxtrain.models.hf.quantisation import Source
from jaxtrain.models.hf.tensor import Tensor
from jaxtrain.models.hf.towers import module_name
from jaxtrain.models.lora import LoraConfig, is_adapter
from jaxtrain.models.new_tokens import Pieces
from jaxtrain.models.peft.adapter import PeftAdapter
from jaxtrain.models.peft.config import WEIGHTS
from jaxtrain.models.pretrained import read_config
from jaxtrain.models.pretrained_weights import PretrainedWeights, place


def open_weights(
    model: Family, lora: LoraConfig | None, shapes: dict[str, Shape], tokens: Pieces | None = None
) -> PretrainedWeights:
    """The weights of `model.pretrained` and, if it is set, of `lora.init`."""
    if lora and lora.init:
        return AdaptedWeights(model, lora.init, shapes, tokens)
    return PretrainedWeights(model, shapes, tokens)


def adapter_digest(folder: Repository) -> str | None:
    """The hash of an adapter's tensors, if it has any."""
    if not (path := folder.find(WEIGHTS)):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class AdaptedWeights(PretrainedWeights):
    """The base's weights, but for the tensors and the rows that the adapter replaces."""

    def __init__(
        self, model: Family, name: str, shapes: dict[str, Shape], tokens: Pieces | None
    ) -> None:
        assert model.pretrained is not None
        self._adapter = adapter = PeftAdapter(name, read_config(model.pretrained, model.ignore))
        on_tables = ("embedding.adapter.", "output.adapter.")
        if model.vocab_size != adapter.vocab_size and any(k.startswith(on_tables) for k in shapes):
            raise UserError(
                f"{name} adapts the embedding or the head, and has no values for the rows of "
                "data.new_tokens; merge it with jaxtrain export, and start from that"
            )
        if model.vision and model.vision.pretrained and adapter.changes_pictures:
            raise UserError(
                f"{name} adapts the tower or the projector of {model.pretrained}, which "
                "model.vision.pretrained replaces; merge it with jaxtrain export first"
            )
        super().__init__(model, shapes, tokens)
        if self.packaging.wrapper and (other := adapter.other_part()):
            raise UserError(
                f"{name} has {other}, which adapts a part that is not loaded; merge it with PEFT "
                "first, or take the text model alone with model.ignore=vision_config"
            )
        self.dtype, self.replaced = "float32", sorted(adapter.replaced)

    @cached_property
    def adapters(self) -> dict[str, np.ndarray]:
        """The adapters' weights. Trained rows are in their tables, so the change to them is 0."""
        found = {k: v for each in self._adapter.targets.values() for k, v in each.weights().items()}
        zeros = {k: np.zeros(x.shape, np.float32) for k, x in self._shapes.items() if is_adapter(k)}
        for name in zeros.keys() & found.keys():
            zeros[name][*map(slice, found[name].shape)] = found[name]
        return zeros

    def load(self) -> dict[str, jax.Array]:
        return super().load() | self.load_adapters()

    def load_adapters(self) -> dict[str, jax.Array]:
        return {k: place(v.__getitem__, self._shapes[k]) for k, v in self.adapters.items()}

    def read(self, tensor: Tensor, experts: slice = slice(None)) -> dict[str, np.ndarray]:
        weights = super().read(tensor, experts)
        if rows := self._adapter.rows.get(tensor.name):
            table = weights[tensor.parts[0]] = weights[tensor.parts[0]].astype(np.float32)
            table[rows[0]] = rows[1].read()
        return weights

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} {self._digest}"

    def origin(self) -> Json:
        own = {"name": self._adapter.folder.id, "sha256": self._digest, "replaced": self.replaced}
        return super().origin() | {"lora_init": own}

    @cached_property
    def _digest(self) -> str | None:
        return adapter_digest(self._adapter.folder)

    @property
    def _has_score_head(self) -> bool:
        return SCORE_TENSOR in self._adapter.replaced or super()._has_score_head

    def _checked(self, tensor: Tensor, name: str, source: Source | None) -> Source:
        own = self._adapter.replaced.get(module_name(name))
        return own or super()._checked(tensor, name, source)
