"""The `precision` section: low-precision matmuls, and quantised or bfloat16 weights."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field, model_validator

from jaxtrain.core.errors import UserError
from jaxtrain.core.patterns import TEXT, Scope, of_any_layer, part_of, select
from jaxtrain.core.section import Count, Section, Several, Text
from jaxtrain.models.layers import amax_history
from jaxtrain.models.layers.linear import Linear
from jaxtrain.models.layers.moe import ExpertLinear
from jaxtrain.models.layers.weights import dotted, is_castable, is_idle, named_weights
from jaxtrain.models.lora import is_adapter
from jaxtrain.models.precision.formats import BLOCK
from jaxtrain.models.precision.quantised import Packed, Packing, PublishedPacking
from jaxtrain.models.precision.scaling import RECIPES


class PublishedFormat(Section):
    format: PublishedPacking
    """The format of the codes and the scales."""
    block: Count | None = None
    """The inputs that share a scale. By default 32 in `mxfp4`, and a whole matrix's in `fp8`."""
    layers: Several[Text]
    """The layers in that format, by their whole paths, with `*` for any block."""

    @model_validator(mode="after")
    def _block_fits(self) -> Self:
        if self.format == "mxfp4" and self.block not in (None, BLOCK):
            raise ValueError(f"mxfp4 has blocks of {BLOCK}; leave out precision.published.block")
        return self

    def packed(self, path: str, kernel: jax.Array) -> Packed:
        if self.format == "fp8":
            return Packed.of(kernel, "fp8", self.block or kernel.shape[-2])
        if (inputs := kernel.shape[-2]) % BLOCK:
            raise UserError(f"{path} has {inputs} inputs, and mxfp4 needs a multiple of {BLOCK}")
        return Packed.of(kernel, "mxfp4", BLOCK)


class PrecisionConfig(Section):
    matmul: Literal["fp8", "mxfp8", "mxfp4", "nvfp4"] | None = None
    """The low-precision format of linear layers' and experts' matmuls; null for `train.dtype`."""
    scaling: Literal["current", "delayed"] = "current"
    """FP8 scaling: `current` from each tensor's amax, or `delayed` from the last steps'."""
    history: Annotated[int, Field(gt=0, le=2**16)] | None = None
    """The length of delayed scaling's amax history, in steps. By default 16, and at most 65,536."""
    frozen: Packing | None = None
    """Quantises the frozen linear layers and experts to this format, as in QLoRA."""
    widen: bool = False
    """Whether the frozen layers of a model in FP8 or MXFP4 are widened, as trained ones are."""
    published: PublishedFormat | None = None
    """The layers that keep their FP8 or MXFP4 codes if frozen. `model.pretrained` gives it."""
    skip: Several[Text] = ()
    """Patterns for layers that stay out of low precision, such as `"blocks.[0,31]"`."""
    weights: Literal["float32", "bfloat16"] = "float32"
    """The dtype of the master weights' matrices. In bfloat16, updates use stochastic rounding."""

    @model_validator(mode="after")
    def _keys_have_an_effect(self) -> Self:
        if self.scaling == "delayed" and self.matmul != "fp8":
            raise ValueError("precision.scaling=delayed needs precision.matmul=fp8")
        if self.history and self.scaling != "delayed":
            raise ValueError("precision.history needs precision.scaling=delayed; set that, or null")
        if self.published and (other := self.first_set("frozen", "widen")):
            raise ValueError(f"precision.{other} replaces precision.published; leave one out")
        if self.skip and not (self.matmul or self.frozen or self.published):
            raise ValueError("precision.skip needs precision.matmul or precision.frozen")
        return self

    def apply(
        self, model: nnx.Module, frozen: Collection[str], scope: Scope = Scope.PLAIN
    ) -> nnx.Module:
        """Applies the section to a new model. `frozen` has the paths of the untrained weights."""
        is_low = self.first_set("matmul", "frozen", "published")
        layers = self._layers(model, scope) if is_low else {}
        packed = {f"{path}.kernel" for path in layers if self.frozen}.intersection(frozen)
        if self.frozen and not packed:
            raise UserError(
                f"precision.frozen={self.frozen} finds no frozen linear layer; add a lora section, "
                "or set train.freeze"
            )
        kept = {f"{path}.kernel" for path in self._published(model) & layers.keys()}
        for path, variable in named_weights(model).items():
            if self.frozen and path in packed:
                variable.set_value(Packed.of(variable[...], self.frozen))
            elif self.published and path in kept and (path in frozen or is_idle(variable)):
                variable.set_value(self.published.packed(path, variable[...]))
            elif self.weights == "bfloat16" and is_castable(variable) and not is_adapter(path):
                variable.set_value(variable[...].astype(jnp.bfloat16))
        for layer in layers.values():
            if self.matmul:
                layer.recipe = RECIPES[self.matmul]
            if self.scaling == "delayed" and isinstance(layer, Linear):
                layer.scale_history = amax_history.AmaxHistory.over(self.history or 16)
        return model

    def _published(self, model: nnx.Module) -> set[str]:
        wanted, layers = self.published.layers if self.published else (), linear_layers(model)
        found = {path for path in layers if path in wanted or of_any_layer(path) in wanted}
        if wanted and not found:
            raise UserError("precision.published.layers has no path such as blocks.*.mlp.up")
        return found

    def _layers(self, model: nnx.Module, scope: Scope) -> dict[str, Linear | ExpertLinear]:
        """The layers in low precision. A tower is small, and stays out as in published models."""
        layers = linear_layers(model)
        skipped = select(self.skip, layers, "precision.skip", scope) if layers else set()
        if scope is not Scope.PLAIN:
            skipped |= {path for path in layers if part_of(path) != TEXT}
        if len(skipped) == len(layers):
            raise UserError(
                "precision finds no layer of the built-in kinds to change; take a pattern "
                "out of precision.skip, or leave precision.matmul and precision.frozen out"
            )
        return {path: layer for path, layer in layers.items() if path not in skipped}


def linear_layers(model: nnx.Module) -> dict[str, Linear | ExpertLinear]:
    """The layers whose kernels may be quantised, by path."""
    modules = nnx.iter_modules(model)
    return {dotted(path): each for path, each in modules if isinstance(each, Linear | ExpertLinear)}
