"""LoRA (Hu et al., 2021): the weights stay frozen, and a low-rank change to some is trained."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, Self

import jax
from flax import nnx
from pydantic import Field, model_validator

from jaxtrain.errors import UserError
from jaxtrain.layers.linear import Linear, LowRank
from jaxtrain.layers.moe import Kernels
from jaxtrain.layers.weights import dotted, names_of
from jaxtrain.models.patterns import select
from jaxtrain.section import Count, Positive, Section, Several, Text, derived


def is_adapter(path: str) -> bool:
    return ".adapter." in path


class LoraConfig(Section):
    rank: Count = 16
    """Of the change to each weight."""
    alpha: Positive = derived()
    """The change is scaled by `alpha / rank`. By default twice the rank."""
    targets: Several[Text] = Field(default=("blocks",), min_length=1)
    """Patterns for the linear layers to adapt, such as `[q, v]`. The head is `output`."""
    also_train: Several[Text] = ()
    """Patterns for weights that are trained whole, such as `[embedding, "*norm"]`."""

    @model_validator(mode="after")
    def _alpha_follows_rank(self) -> Self:
        self.fill(alpha=2.0 * self.rank)
        return self

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(self, model: Any, rngs: nnx.Rngs) -> Any:
        """Gives the targets adapters, which start as PEFT's do."""
        modules = nnx.iter_modules(model)
        layers: dict[str, Any] = {
            dotted(path): m for path, m in modules if isinstance(m, Linear | Kernels)
        }
        shapes = {path: (m.kernel.shape, names_of(m.kernel)) for path, m in layers.items()}
        if (head := getattr(model, "output", None)) is not None:
            layers["output"] = head
            shapes["output"] = (head.table.shape[::-1], names_of(head.table)[::-1])
        elif "output" in self.targets:
            raise UserError(
                "lora.targets has output, which is tied to the embedding and could not be merged; "
                "set model.tie_embeddings=false, or leave it out"
            )
        by_inputs = defaultdict(list)
        for path in sorted(select(self.targets, layers, "lora.targets")):
            by_inputs[shapes[path][0][:-1]].append(path)
        for inputs, paths in by_inputs.items():
            # Drawn together, since hundreds of draws take minutes to compile.
            drawn = jax.random.uniform(rngs.params(), (len(paths), *inputs, self.rank), minval=-1)
            drawn = jax.lax.optimization_barrier(drawn * inputs[-1] ** -0.5)
            for index, path in enumerate(paths):
                (*_, outputs), names = shapes[path]
                layers[path].adapter = LowRank(drawn[index], outputs, names, self.scale)
        return model

    def frozen(self, paths: Collection[str]) -> set[str]:
        base = {path for path in paths if not is_adapter(path)}
        return base - select(self.also_train, sorted(base), "lora.also_train")
