"""The tensors of a PEFT adapter, matched to its config and to the weights of its base model."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.patterns import TEXT, Scope, part_of
from jaxtrain.models.families.base import Family
from jaxtrain.models.hf.classifier import SCORE_TENSOR
from jaxtrain.models.hf.files import FLOATS, Stored, tensors_in
from jaxtrain.models.hf.multimodal import OTHER_PARTS, nested_name, prefix_among
from jaxtrain.models.hf.tensor import Tensor
from jaxtrain.models.hf.towers import module_name
from jaxtrain.models.layers.weights import is_idle, named_weights
from jaxtrain.models.lora import LOOKUPS, PATCHES
from jaxtrain.models.peft.config import CONFIG, WEIGHTS, PeftConfig
from jaxtrain.models.peft.towers import Spellings, is_never_run, sees_pictures
from jaxtrain.models.precision_config import linear_layers

PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"
"""Whatever its name says, this tensor holds the rows themselves."""
MAGNITUDE = "lora_magnitude_vector"

_WRAPPED = re.compile(r"(\.token_adapter)?\.base_layer|\.original_module")
_SAVED_AGAIN = re.compile(r"\.modules_to_save(\.default)?")


def factor_names(layer: str) -> tuple[str, str]:
    """PEFT's names for the A `[rank, inputs]` and the B `[outputs, rank]` of one of our layers."""
    if layer in LOOKUPS:
        return "lora_embedding_A", "lora_embedding_B"
    return "lora_A.weight", "lora_B.weight"


def peft_shapes(inputs: Sequence[int], outputs: int, rank: int) -> tuple[tuple[int, ...], ...]:
    """The shapes of A, B and DoRA's magnitudes. A convolution has several axes of `inputs`."""
    ones = (1,) * (len(inputs) - 1)
    return (rank, *inputs), (outputs, rank, *ones), (1, outputs, *ones) if ones else (outputs,)


def layer_of(weight: str) -> str:
    return weight.rpartition(".")[0]


class Target(NamedTuple):
    """One adapted module of PEFT's, which may be several fused layers of ours."""

    tensor: Tensor
    rank: int
    alpha: float
    a: Stored
    b: Stored
    magnitude: Stored | None

    def weights(self) -> dict[str, np.ndarray]:
        """Our adapters' weights, without a table's padding. Fused layers each get a copy of A."""
        # Those of a patch embedding are convolutions.
        a, b = (x.read().astype(np.float32).reshape(x.shape[0], -1).T for x in (self.a, self.b))
        a, b = (b.T, a.T) if layer_of(self.tensor.parts[0]) in LOOKUPS else (a, b)
        split = partial(Tensor.split, replace(self.tensor, is_transposed=False))
        found = {"a": dict.fromkeys(self.tensor.parts, a), "b": split(b)}
        if self.magnitude:
            found["magnitude"] = split(self.magnitude.read().astype(np.float32).ravel())
        return {f"{layer_of(k)}.adapter.{x}": v for x in found for k, v in found[x].items()}


class PeftAdapter:
    """An adapter, checked whole: each tensor that its config needs is there, and each is read.

    It sees the embedding and the head as two tables, since PEFT may change one of a tied pair.
    """

    def __init__(self, name: str, base: Family) -> None:
        self.folder = Repository(name)
        self.config = PeftConfig.read(self.folder)
        if self.config.has_score_head or base.head:
            base = base.model_copy(update={"head": "score", "tie_embeddings": False})
        self._base = base
        self.targets: dict[str, Target] = {}
        self.replaced: dict[str, Stored] = {}
        """The tensors that take the place of the base model's, by their names there."""
        self.trained: list[str] = []
        """Those of our weights that are trained in full."""
        self.rows: dict[str, tuple[list[int], Stored]] = {}
        """The ids and the values of the rows that take the place of a table's own."""
        self._stored, self._faults = self._list(), list[str]()
        self._check_labels()
        self._shared: list[Stored] = []
        names = [key.removeprefix(PREFIX) for key in self._stored]
        self._others, self._spellings = self._set_aside(names)
        self.scope = Scope.TOWER if base.vision else Scope.PLAIN
        self._prefix = prefix_among(names)
        # A model's own code, which older adapters were trained with, has the files' names.
        self._is_renamed = all(base.hf.module_name(name) == name for name in names)
        modules = base.hf.modules
        is_renamed = any(key.startswith(f"{PREFIX}lm_head.") for key in self._stored)
        tables = modules["embedding"], "lm_head" if is_renamed else modules["output"]
        self._tables = tuple(map(self._nested, tables))
        self._pair = tuple(f"{modules[table]}.weight" for table in ("embedding", "output"))
        self.vocab_size = self._vocab_size()
        tensors, self.layers, idle = _structure(base, self.vocab_size)
        tensors = [x for x in tensors if not sees_pictures(x) or self._spellings.of(x.name)]
        for tensor in sorted(tensors, key=lambda each: each.name != self._pair[0]):
            if not tensor.parts[0].startswith("mtp."):  # transformers has no such modules.
                self._match(tensor)
        self._check(tensors)
        self.layers = [layer for layer in self.layers if layer not in idle]
        self.targets = {
            k: x for k, x in self.targets.items() if layer_of(x.tensor.parts[0]) not in idle
        }

    @property
    def is_tied(self) -> bool:
        """Whether the base's tables are tied, and the adapter does the same to both."""
        if not self._base.tie_embeddings:
            return False
        targets = [self.targets.get(name) for name in self._pair]
        if any(targets) or {"embedding.table", "output.table"} & {*self.trained}:
            if (self.config.use_dora and any(targets)) or not self.config.ensure_weight_tying:
                return False
            if any(targets) and not (targets[0] and targets[1] and _are_tied(*targets)):  # type: ignore[arg-type]
                return False
        tables, rows = (
            [each.get(name) for name in self._pair] for each in (self.replaced, self.rows)
        )
        return rows[0] == rows[1] and _is_same(*tables)  # type: ignore[arg-type]

    @property
    def changes_pictures(self) -> bool:
        """Whether it adapts or replaces any of the tower or the projector."""
        return any(map(self._spellings.of, [*self.targets, *self.replaced]))

    def _list(self) -> dict[str, Stored]:
        if not (path := self.folder.find(WEIGHTS)):
            raise UserError(
                f"{self.folder.name} has no {WEIGHTS}; a pickle, such as adapter_model.bin, is "
                "never read, so save the adapter with safe_serialization=True"
            )
        found = tensors_in(path)
        # PEFT writes some of `modules_to_save` twice.
        twice = {k for k in found if (plain := _SAVED_AGAIN.sub("", k)) != k and plain in found}
        return {key: stored for key, stored in found.items() if key not in twice}

    def _check_labels(self) -> None:
        head = self._stored.get(PREFIX + SCORE_TENSOR)
        if head and len(head.shape) == 2 and head.shape[0] != 1:
            raise UserError(
                f"{self.folder.name} is a classifier with {head.shape[0]} labels, and a reward "
                "model has one; name an adapter that was trained with num_labels=1"
            )

    def _set_aside(self, names: list[str]) -> tuple[list[Stored], Spellings]:
        """Takes out the tensors of parts that are not loaded, and of an unchanged tower."""
        others = [k for k in filter(OTHER_PARTS.fullmatch, names) if PREFIX + k in self._stored]
        for name in filter(is_never_run, others):
            del self._stored[PREFIX + name]
        others = [name for name in others if not is_never_run(name)]
        own = [*filter(Spellings(others).of, others)] if self._base.vision else []
        own = own if _changing(self._stored[PREFIX + name] for name in own) else []
        return [self._stored.pop(PREFIX + k) for k in others if k not in own], Spellings(own)

    def other_part(self) -> str | None:
        """A tensor that changes a part that is not loaded, such as an audio tower."""
        return _changing(self._others)

    def _nested(self, name: str) -> str:
        """The name that a part of the model has in the adapter."""
        return self._spellings.of(name) or nested_name(
            self._base.hf.module_name(name) if self._is_renamed else name, self._prefix
        )

    def _vocab_size(self) -> int:
        """That of a table that was saved, or the base's with room for the rows that were added."""
        for key, stored in self._stored.items():
            if (
                _WRAPPED.sub("", key) in (f"{PREFIX}{m}.weight" for m in self._tables)
                and stored.shape
            ):
                return stored.shape[0]
        ids = (i for m in self._tables for i in self.config.tokens(m, m == self._tables[0]))
        return max(self._base.vocab_size or 0, max(ids, default=0) + 1)

    def _match(self, tensor: Tensor) -> None:
        """Takes what the adapter has for one tensor of the base. The embedding comes first."""
        config, is_head = self.config, tensor.name == self._pair[1]
        name = f"{self._tables[1]}.weight" if is_head else self._nested(tensor.name)
        (module, _, leaf), layer = name.rpartition("."), layer_of(tensor.parts[0])
        follows = is_head and self._base.tie_embeddings and config.ensure_weight_tying
        is_layer = layer in self.layers and not tensor.is_stack
        is_target = is_layer and config.targets(module, "." in layer and layer != PATCHES)
        if follows and self._pair[0] in self.targets:
            is_target = f"{PREFIX}{module}.lora_A.weight" in self._stored
        if is_target and leaf == "weight":
            self.targets[tensor.name] = self._target(tensor, module)
        is_saved = config.saves(name) or (follows and "embedding.table" in self.trained)
        is_bias = leaf.endswith("bias") and {"all": True, "lora_only": is_target}.get(
            config.bias, False
        )
        if is_saved or is_bias or tensor.is_table:
            self._replace(tensor, name, is_saved)
        if (is_saved or is_bias) and not tensor.is_exact:
            self.trained += tensor.parts
        if tensor.is_table:
            self._take_rows(tensor, module, is_changed=is_saved or is_target)

    def _target(self, tensor: Tensor, module: str) -> Target:
        layer, rank = layer_of(tensor.parts[0]), self.config.rank(module)
        is_flipped = tensor.is_transposed or layer == "output"
        outputs, *inputs = tensor.shape if is_flipped else tensor.shape[::-1]
        names = (f"{module}.{name}" for name in factor_names(layer))
        *factors, lengths = peft_shapes(inputs, outputs, rank)
        a, b = map(self._take, names, factors)
        magnitude = self._take(f"{module}.{MAGNITUDE}", lengths) if self.config.use_dora else None
        return Target(tensor, rank, self.config.alpha(module), a, b, magnitude)

    def _replace(self, tensor: Tensor, name: str, is_saved: bool) -> None:
        """Takes a module's trained copy, and the base's own tensor if that was saved too."""
        if tensor.is_stack:
            self._faults.append(f"saves the routed experts' {name}, which is not supported")
            return
        saved = self._take(name, tensor.shape) if is_saved else None
        keys = [key for key in self._stored if _WRAPPED.sub("", key) == PREFIX + name]
        originals = [self._take(key.removeprefix(PREFIX), tensor.shape) for key in keys]
        if tensor.name == self._pair[0]:
            self._shared = originals if self._base.tie_embeddings else []
        elif tensor.name == self._pair[1] and self._base.tie_embeddings:
            if originals and self._pair[0] not in self.replaced:
                self.replaced[self._pair[0]] = originals[0]
            originals += self._shared
        if found := saved or next(iter(originals), None):
            self.replaced[tensor.name] = found

    def _take_rows(self, tensor: Tensor, module: str, is_changed: bool) -> None:
        ids = self.config.tokens(module, tensor.name == self._pair[0])
        is_tied = self._base.tie_embeddings and tensor.name in self._pair
        tied = self.rows.get(self._pair[0]) if is_tied else None
        if tied and ids in ([], tied[0]):
            self._stored.pop(f"{PREFIX}{module}.{ROWS}", None)
            self.rows[tensor.name] = tied
        elif ids:
            self.rows[tensor.name] = (
                ids,
                self._take(f"{module}.{ROWS}", (len(ids), tensor.shape[1])),
            )
        if is_changed and tensor.name in self.rows:
            self._faults.append(f"has trainable_token_indices on {module}, which it also adapts")
        if max(ids, default=0) >= self.vocab_size or len({*ids}) < len(ids):
            self._faults.append(f"has trainable_token_indices that repeat, or that {module} lacks")

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        if (found := self._stored.pop(key := PREFIX + name, None)) is None:
            self._faults.append(f"has no tensor {key}, which its {CONFIG} needs")
        elif found.dtype not in FLOATS or found.shape != shape:
            self._faults.append(
                f"has {key} as {found.dtype} {found.shape}, and its {CONFIG} and the base model "
                f"need floats {shape}"
            )
        return found  # type: ignore[return-value]

    def _check(self, tensors: list[Tensor]) -> None:
        name, advice = self.folder.name, "check that it was made for this base model"
        if unread := sorted(self._stored):
            fixed = (t for t in tensors if layer_of(t.parts[0]) not in self.layers)
            stems = tuple(f"{PREFIX}{layer_of(self._nested(each.name))}.lora_" for each in fixed)
            if any(key.startswith(stems) for key in unread):
                advice = "that layer takes no adapter here, so merge it with PEFT first"
            if any(".experts." in key for key in unread):
                advice = "adapters on routed experts are not read, so merge it with PEFT first"
            missing = f", and it {self._faults[0]}" if self._faults else ""
            raise UserError(
                f"{name} has {len(unread)} tensor(s) that nothing reads, such as "
                f"{' and '.join(unread[:2]):.300}{missing}; {advice}"
            )
        alone = [each for each in self._pair if each not in self.replaced]
        if len(alone) == 1 and not self._base.head and self.vocab_size != self._base.vocab_size:
            self._faults.append(f"has resized the vocabulary, and has no {alone[0]}")
        if not self.targets:
            self._faults.append("has target_modules that match no layer")
        if self._faults:
            raise UserError(f"{name} {self._faults[0]}; {advice}")


def _structure(base: Family, vocab_size: int) -> tuple[list[Tensor], list[str], set[str]]:
    """The untied model's tensors, the layers that can have an adapter, and the tower's idle."""
    config = base.model_copy(update={"vocab_size": vocab_size, "tie_embeddings": False})
    model = jax.eval_shape(lambda: config.build(nnx.Rngs(0)))
    weights, layers = named_weights(model), [*linear_layers(model), *LOOKUPS, "output"]
    idle = {layer_of(k) for k, each in weights.items() if is_idle(each) and part_of(k) != TEXT}
    tensors = config.hf.tensors(config, weights)
    return [replace(each, name=module_name(each.name)) for each in tensors], layers, idle


def _changing(tensors: Iterable[Stored]) -> str | None:
    """The first of a part's tensors that changes it. Training on text alone leaves its B at 0."""
    return next((x.name for x in tensors if ".lora_A." not in x.name and x.read().any()), None)


def _is_same(first: Stored | None, second: Stored | None) -> bool:
    if first == second or not (first and second):
        return first == second
    return np.array_equal(first.read(), second.read())


def _are_tied(embedding: Target, head: Target) -> bool:
    pairs = zip(embedding.weights().values(), head.weights().values(), strict=True)
    return embedding.alpha == head.alpha and all(np.array_equal(*pair) for pair in pairs)
