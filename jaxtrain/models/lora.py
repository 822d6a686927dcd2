"""LoRA (Hu et al., 2021): the weights stay frozen, and a low-rank update to some is trained."""

from collections import Counter, defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field, model_validator

from jaxtrain.core.errors import UserError
from jaxtrain.core.patterns import TEXT, Scope, part_of, select
from jaxtrain.core.section import BelowOne, Natural, Positive, Section, Several, Text, derived
from jaxtrain.core.stacks import unstack
from jaxtrain.core.types import PyTree
from jaxtrain.models.block import Block
from jaxtrain.models.layers import flax_lora
from jaxtrain.models.layers.linear import Linear, LoraAdapter
from jaxtrain.models.layers.matmuls import gathered_axis
from jaxtrain.models.layers.moe import ExpertLinear
from jaxtrain.models.layers.score_head import SCORE, ScoreHead
from jaxtrain.models.layers.vocabulary import Vocabulary
from jaxtrain.models.layers.weights import dotted, is_idle, named_weights, names_of, weight
from jaxtrain.models.new_tokens import unfreeze_rows
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.models.sizes import Rank
from jaxtrain.parallel.rules import Names

LOOKUPS = ("embedding", "positions", "layer_embedding")
"""The tables that are looked up. DoRA's magnitudes are by feature there, as PEFT's are."""
PATCHES = "tower.patches"
"""The patch embedding. As a lookup does, it takes an adapter only where it is named in full."""
_MAGNITUDE = ".adapter.magnitude"
Value = TypeVar("Value")


def is_adapter(path: str) -> bool:
    return path.endswith((".adapter.a", ".adapter.b", _MAGNITUDE, ".token_adapter.table"))


def adapters_of(model: nnx.Module) -> dict[str, LoraAdapter]:
    """A model's adapters, by the paths of their layers."""
    found = nnx.iter_modules(model)
    return {dotted(keys[:-1]): each for keys, each in found if isinstance(each, LoraAdapter)}


def first_magnitudes(weights: dict[str, PyTree]) -> dict[str, jax.Array]:
    """The DoRA magnitudes that leave these weights as they are: the norms of their columns."""

    def norms(layer: str) -> jax.Array:
        matrix = weights.get(f"{layer}.kernel", weights.get(f"{layer}.table"))
        axis = int(f"{layer}.table" in weights and layer not in LOOKUPS)
        matrix = matrix.unpacked() if is_packed(matrix) else jnp.asarray(matrix, jnp.float32)
        return jnp.linalg.norm(matrix, axis=axis)

    return {k: norms(k.removesuffix(_MAGNITUDE)) for k in weights if k.endswith(_MAGNITUDE)}


def token_adapter_path(table: str) -> str:
    """The path of a table's adapter for `lora.tokens`, from the table's own path."""
    return table.replace(".table", ".token_adapter.table")


class LoraConfig(Section):
    rank: Rank = 16
    """The rank of each adapter."""
    alpha: Positive = derived()
    """An update is scaled by `alpha / rank`. By default twice the rank, or with `rslora` 8."""
    targets: Several[Text] = Field(default=("blocks",), min_length=1)
    """The target modules: patterns for linear layers, such as `[q, v]`, `output` or `tower`."""
    ranks: dict[Text, Rank] | None = None
    """Other ranks for the targets that a pattern matches, such as `{mlp: 4}`."""
    alphas: dict[Text, Positive] | None = None
    """Other values of `alpha`, in the same way."""
    rslora: bool = False
    """Rank-stabilised LoRA: an update is scaled by `alpha / sqrt(rank)`."""
    dora: bool = False
    """Weight-decomposed LoRA (DoRA): the length of each output's weights is trained apart."""
    dropout: BelowOne = 0.0
    """The rate of dropout on the inputs of the adapters in the blocks."""
    also_train: Several[Text] = ()
    """Patterns for weights that are trained in full, such as `[embedding, "*norm"]`."""
    tokens: Several[Natural] | None = None
    """Ids whose embeddings are trained, or `[]`. By default the data's untrained added tokens."""
    init: Text | None = None
    """A PEFT adapter to start from, as a folder or a hub name. It gives the other keys."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.fill(alpha=8.0 if self.rslora else 2.0 * self.rank)
        if twice := [token for token, count in Counter(self.tokens or ()).items() if count > 1]:
            raise ValueError(f"lora.tokens has {twice[0]} twice; list each id once")
        return self

    def divisor(self, rank: int) -> float:
        """What `alpha` is divided by, in an adapter of this rank."""
        return rank**0.5 if self.rslora else rank

    def attach(self, model: nnx.Module, rngs: nnx.Rngs, scope: Scope = Scope.PLAIN) -> nnx.Module:
        """Adds an adapter to each target layer, initialised as PEFT does."""
        layers: dict[str, Any] = {dotted(keys): layer for keys, layer in nnx.iter_modules(model)}
        tables = {name: t for name, t in vars(model).items() if isinstance(t, Vocabulary)}
        shapes = self._targets(layers, tables, scope)
        ranks, alphas = dict.fromkeys(shapes, self.rank), dict.fromkeys(shapes, self.alpha)
        ranks |= by_path(self.ranks, shapes, "lora.ranks", scope)
        alphas |= by_path(self.alphas, shapes, "lora.alphas", scope)
        alike = defaultdict(list)
        for path, (shape, _) in shapes.items():
            alike[*shape[:-1], ranks[path]].append(path)
        for (*inputs, rank), paths in alike.items():
            # Drawn together, since hundreds of draws take minutes to compile.
            drawn = jax.random.uniform(rngs.params(), (len(paths), *inputs, rank), minval=-1)
            drawn = drawn * inputs[-1] ** -0.5
            for path, a in zip(paths, unstack(drawn, len(paths)), strict=True):
                (*_, outputs), names = shapes[path]
                is_lookup = path in tables and path in LOOKUPS
                a = a * (3 * len(a)) ** 0.5 if is_lookup else a  # With a variance of 1.
                adapter = LoraAdapter(a, outputs, names, alphas[path] / self.divisor(rank))
                if self.dora:  # See `first_magnitudes`.
                    size, axis = (len(a), None) if is_lookup else (outputs, names[-1])
                    adapter.magnitude = weight(jnp.ones(size), gathered_axis(axis))
                adapter.dropout = 0.0 if path in tables else self.dropout
                if path not in tables and (scope is Scope.PLAIN or part_of(path) == TEXT):
                    self._check_options(path, layers)
                layers[path].adapter = adapter
                flax_lora.use_adapter(layers[path])
        if self.tokens:
            _check_tokens(tables, self.tokens)
            unfreeze_rows(model, self.tokens, self.frozen(named_weights(model), scope))
        return model

    def _targets(
        self, layers: dict[str, Any], tables: dict[str, Vocabulary], scope: Scope
    ) -> dict[str, tuple[tuple[int, ...], Names]]:
        """The shape `[..., inputs, outputs]` and the axes of each target's matrix."""
        shapes = {}
        for path, layer in layers.items():
            if isinstance(layer, Linear | ExpertLinear):
                if is_idle(layer.kernel) or (self.init and path.startswith("mtp.")):
                    continue  # PEFT's adapters have nothing for multi-token prediction.
                shapes[path] = layer.kernel.shape, names_of(layer.kernel)
            elif shape := flax_lora.matrix_of(layer):
                shapes[path] = shape
            elif path in tables and path in ("output", *self.targets):  # No glob takes a lookup.
                shapes[path] = layer.table.shape[::-1], names_of(layer.table)[::-1]
        if isinstance(layers.get("score"), ScoreHead):
            if head := next((name for name in ("output", "score") if name in self.targets), None):
                raise UserError(
                    f"lora.targets has {head}, and a reward model's head is trained in full; take "
                    "it out"
                )
        elif tables and "output" not in tables:
            if "output" in self.targets:
                raise UserError(
                    "lora.targets has output, which is tied to the embedding and could not be "
                    "merged; set model.tie_embeddings=false, or target embedding to adapt both"
                )
            if self.dora and "embedding" in shapes:
                raise UserError(
                    "lora.dora scales an embedding by feature and a head by token, and here they "
                    "are tied; set model.tie_embeddings=false, or do not target embedding"
                )
        if scope is not Scope.PLAIN and PATCHES not in self.targets:
            shapes.pop(PATCHES, None)
        chosen = select(self.targets, shapes, "lora.targets", scope)
        if "blocks" in self.targets:
            chosen |= {path for path in shapes if fnmatchcase(path, "mtp.*.block.*")}
        return {path: shapes[path] for path in sorted(chosen)}

    def _check_options(self, path: str, layers: dict[str, Any]) -> None:
        layer, outer = layers[path], (layers.get(path.rsplit(".", up)[0]) for up in range(1, 5))
        if isinstance(layer, Linear):
            key = None if Block in map(type, outer) else self.first_set("dropout")
            kind = "a layer outside a decoder's blocks"
        else:
            key = self.first_set("dora", "dropout")
            kind = "routed experts" if isinstance(layer, ExpertLinear) else "a Flax layer"
        if key:
            raise UserError(
                f"lora.{key} does not work on {kind}, such as {path}; leave it out, or narrow "
                "lora.targets"
            )

    def frozen(self, paths: Collection[str], scope: Scope = Scope.PLAIN) -> set[str]:
        """The weights that are not trained. A reward model's head is, as PEFT's is."""
        base = {path for path in paths if not is_adapter(path)}
        return base - {SCORE} - select(self.also_train, sorted(base), "lora.also_train", scope)


def _check_tokens(tables: dict[str, Vocabulary], tokens: tuple[int, ...]) -> None:
    if "embedding" not in tables:
        raise UserError(
            "lora.tokens is for built-in language models; leave it out, and name the model's "
            "embedding in lora.also_train"
        )
    if max(tokens) >= (size := tables["embedding"].size):
        raise UserError(
            f"lora.tokens has {max(tokens)}, and the model's ids end at {size - 1}; take it out"
        )


def by_path(
    values: dict[str, Value] | None, paths: Collection[str], key: str, scope: Scope = Scope.PLAIN
) -> dict[str, Value]:
    """The value of each path that a pattern matches. The patterns' order is not stored."""
    found: dict[str, Value] = {}
    for pattern, value in (values or {}).items():
        for path in sorted(select([pattern], paths, key, scope)):
            if found.setdefault(path, value) != value:
                raise UserError(
                    f"{key} gives {path} both {found[path]} and {value}; narrow one of the patterns"
                )
    return found
