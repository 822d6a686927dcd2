"""The weights to export, read onto the host a few at a time."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxtrain.config.build import unsharded_state
from jaxtrain.config.trained import trained_rows
from jaxtrain.core.errors import UserError
from jaxtrain.export.held import HeldModel
from jaxtrain.export.updates import Update, read_updates
from jaxtrain.models.families.base import Family
from jaxtrain.models.hf.packaging import PACKAGING, Packaging
from jaxtrain.models.hf.tensor import Tensor
from jaxtrain.models.hf.wrappers import WRAPPERS, wrapper_type
from jaxtrain.models.lora import adapters_of, token_adapter_path
from jaxtrain.models.peft.weights import AdaptedWeights, open_weights
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.run.assets import is_exported_as_text
from jaxtrain.run.load_model import SavedModel

log = logging.getLogger(__name__)


class Source:
    def __init__(self, saved: SavedModel) -> None:
        if not isinstance(model := saved.config.model, Family):
            raise UserError(
                f"{saved.name} has model.family={model.family}, and this is for built-in "
                "language models; in a program, jaxtrain.load(MODEL).module gives it"
            )
        is_text = is_exported_as_text(saved.config, is_trained=bool(saved.run))
        self.saved, self.model = saved, model.without_tower() if is_text else model
        if reason := self.model.why_not_exported():
            raise UserError(f"{saved.name} cannot be exported: {reason}")
        for caution in model.export_cautions():
            log.warning("%s", caution)
        abstract, lora = unsharded_state(saved.config), saved.config.lora
        self.shapes, self.adapters = abstract.shapes, adapters_of(abstract.model())
        is_published = not (saved.run or isinstance(saved, HeldModel))
        self.published = open_weights(model, lora, self.shapes.weights) if is_published else None
        packaging = self.published.packaging if self.published else _recorded(saved)
        self.base_type: str | None = (packaging.wrapper or {}).get("model_type")
        """The `model_type` of the base, if that is multimodal."""
        packaging = packaging.text_only() if is_text else packaging
        if packaging.wrapper is None and self.model.vision:
            prefix = WRAPPERS[wrapper_type(model, model.hf)].prefix
            packaging = replace(packaging, prefix=prefix, wrapper={})
        elif packaging.wrapper is None:
            self.model = model.without_tower()
        self.packaging = packaging
        self.tensors = self.model.hf.tensors(self.model, self.shapes.weights, {*packaging.names})

    def copies(self) -> dict[str, str]:
        """The further names of tensors that are stored twice, but for those that the base lacks."""
        hf, names = self.model.hf, self.packaging.names
        embedding, head = (f"{hf.modules[table]}.weight" for table in ("embedding", "output"))
        tied = {head: embedding} if self.model.tie_embeddings else {}
        copies = hf.copies(self.model).items()
        return {name: tied.get(k, k) for name, k in copies if name in names or not names}

    def merged(self, tensors: Sequence[Tensor]) -> dict[str, np.ndarray]:
        """The weights in these tensors, with their adapters' changes added."""
        weights = self.base(tensors)
        for name, update in self.updates(tensors).items():
            weights[name] = update.merged(weights[name])
        tokens = trained_rows(self.saved.config)
        for name, change in self.token_changes(weights).items():
            weights[name] = weights[name].astype(np.float32)
            weights[name][[*tokens]] += change
        return weights

    def base(self, tensors: Sequence[Tensor]) -> dict[str, np.ndarray]:
        """The weights in these tensors, without their adapters and a table's padding."""
        if self.published:
            return {k: v for tensor in tensors for k, v in self.published.read(tensor).items()}
        sizes = {name: tensor.shape[0] for tensor in tensors for name in tensor.parts}
        found = self._read(sizes).items()
        return {k: w[: sizes[k]] if k.endswith(".table") else w for k, w in found}

    def updates(self, tensors: Sequence[Tensor]) -> dict[str, Update]:
        """LoRA's update to each adapted weight in these tensors."""
        return read_updates(tensors, self.adapters, self._read)

    def token_changes(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """The trained change to the rows of `lora.tokens`, for each named table that has one."""
        paths = {name: token_adapter_path(name) for name in names if name.endswith(".table")}
        paths = {name: path for name, path in paths.items() if path in self.shapes.weights}
        found = self._read(paths.values())
        return {name: found[path] for name, path in paths.items()}

    def _read(self, names: Collection[str]) -> dict:
        if not names:
            return {}
        if isinstance(self.published, AdaptedWeights):
            return {name: self.published.adapters[name] for name in names}
        shapes = self.shapes.weights
        wanted = jax.tree.map(lambda x: x.update(sharding=None), {k: shapes[k] for k in names})
        found = self.saved.read(self.shapes.with_weights(wanted)).weights
        return {k: np.asarray(w.unpacked()) if is_packed(w) else w for k, w in found.items()}


def _recorded(saved: SavedModel) -> Packaging:
    if isinstance(saved, HeldModel):
        return Packaging(**json.loads(saved.files.get(PACKAGING, b"{}")))
    return Packaging(**saved.assets.read_json(PACKAGING) or {})
