"""A step's FLOPs and array sizes, independent of the layout, from the model's weight shapes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax

from jaxtrain.config import Config
from jaxtrain.config.build import unsharded_state
from jaxtrain.config.objective import needs_reference
from jaxtrain.config.teacher import as_run
from jaxtrain.config.trained import optimizer_of
from jaxtrain.core.types import Shape
from jaxtrain.models.families.moe import MoeFamily
from jaxtrain.models.families.mtp import MultiToken
from jaxtrain.models.layers.kv_cache import CacheSpec
from jaxtrain.models.linear_attention_config import RecurrentConfig
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.models.towers.work import flops_per_patch, picture_sizes
from jaxtrain.parallel.rules import FSDP_NAMES, Names
from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.training.abstract_state import AbstractState
from jaxtrain.training.objectives.registry import POST_TRAINING
from jaxtrain.training.pipeline.costs import output_head, part_costs
from jaxtrain.training.pipeline.simulate import Cost


class Weight(NamedTuple):
    module: str
    """The part of a block that it is in."""
    shape: tuple[int, ...]
    names: Names
    is_trained: bool
    is_low_precision: bool
    """Whether it multiplies in `precision.matmul`."""
    is_packed: bool
    stored: int
    """Bytes, with those of any average or reference."""
    moments: int
    """Bytes of its optimizer's state."""
    has_dropout: bool
    has_dora: bool
    """Whether it is a kernel whose adapter has these."""

    @property
    def is_expert(self) -> bool:
        return "experts" in self.names

    def local(self, grid: Grid) -> tuple[int, ...]:
        """Its shape on a device, after FSDP's all-gather."""
        pairs = zip(self.shape, self.names, strict=False)
        return tuple(-(-size // grid.shards(None if n in FSDP_NAMES else n)) for size, n in pairs)


Part = tuple[tuple[Weight, float], ...]
"""The distinct weights of the embedding, a layer or the head, each with its count."""


class Share(NamedTuple):
    """One device's shard of a `Part`, before ZeRO."""

    stored: float
    """Bytes, as are `moments`. The other fields count elements."""
    moments: float
    trained: float
    matrices: float
    whole_trained: float
    whole_matrices: float
    """`trained` and `matrices` after FSDP's all-gather."""
    largest: float
    """The largest gathered matrix."""
    cast: float
    """The bytes of `matrices` in the activations' dtype, or still packed."""


class Widths(NamedTuple):
    """The activations that one device makes in a layer, in elements for each of its tokens."""

    stream: float
    inputs: float
    """The matmuls' inputs."""
    outputs: float
    mixed: float
    """The output of attention, or of the mixer in its place."""
    recurrent: float
    """That of `mixed` which comes from linear attention."""
    routed: float
    """The copies of the tokens that come to its experts."""
    inside: float
    """The experts' part of `outputs`."""
    adapted: float
    """What LoRA's dropout and DoRA keep for the backward pass, beside those."""


class PictureWork(NamedTuple):
    """What the tower and the projector do for a patch, in a picture of the largest size."""

    keys: int = 0
    forward: float = 0.0
    """FLOPs, as are those of `backward`."""
    backward: float = 0.0
    passed_blocks: int = 0
    """The tower's blocks that the backward pass goes through."""


def uncovered(config: Config) -> str | None:
    """A setting whose memory the estimate would miss, and what to do about it."""
    if not config.is_decoder:
        return f"model.family={config.model.family}; set the layout yourself"
    if config.memory.stream != "none":
        return "memory.stream; set that to none"
    if config.decoder.attention_dropout:
        return "model.attention_dropout, which holds every score; set that to 0"
    if config.train.objective != config.train.text_objective:
        return f"train.objective={config.train.objective}; set the layout yourself"
    return None


class Workload:
    """A built-in language model's costs. Every layer is taken to cost as much as the mean one."""

    def __init__(
        self,
        config: Config,
        abstract: AbstractState | None = None,
        reward_models: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`config` must have `model.vocab_size`. A `train.dtype` of `auto` is taken as on a GPU.

        Args:
          reward_models: each one's bytes, and the width along which its weights are sharded.
        """
        config = config.with_dtype(has_bfloat16=True)
        model, length = config.decoder, config.data.seq_len
        self.config, self.model, self._reward_models = config, model, reward_models
        self.layers, self.width = model.layers, 4 if config.train.dtype == "float32" else 2
        self.has_backward, name = config.optimizer.name != "zo_sgd", config.train.objective
        self.batch_size = config.train.sequences // (config.islands.count if config.islands else 1)
        section = getattr(config, name) if name in POST_TRAINING else None
        objective = section and POST_TRAINING[name](section)
        self.has_reference = bool(objective and needs_reference(objective))
        self._has_prepass = bool(objective and objective.prepass)
        abstract = abstract or unsharded_state(config, optimizer_of(config), self.has_reference)
        self.teacher = abstract.teacher and _teacher(config, abstract.teacher)
        self._shapes, self._model = abstract.shapes, abstract.model()
        self._sizes: dict[str, float] = self._model.matrix_sizes()

        weights, (first, last) = _weights(abstract, self._model), self._model.kept_to_ends()

        def part(modules: Iterable[str], count: int = 1) -> Part:
            own = Counter(w for name, w in weights.items() if name.split(".")[0] in modules)
            return tuple((weight, number / count) for weight, number in own.items())

        self.first, self.layer = part({*first, "embedding"}), part({"blocks"}, self.layers)
        self.last = part(last)
        head, has_gradient = output_head(self._sizes, self._shapes)
        self.table = weights[head]._replace(is_trained=has_gradient)
        self.parameters = sum(math.prod(weight.shape) for weight in weights.values())
        flops = [self._model.mixing_flops(at, length) for at in range(self.layers)]
        self.mixing_flops = sum(flops) / self.layers
        """A layer's forward FLOPs for each token, outside its linear layers."""
        self.attention = list(filter(None, map(model.attention_at, range(self.layers))))
        self.attending = len(self.attention) / self.layers
        normalised = sum(".q_norm." in name for name in weights if name.startswith("blocks."))
        self.normalises_heads = normalised / self.layers
        self.top_k, self.sparse, self.routed_width = 0, 0.0, model.dim
        if isinstance(model, MoeFamily):
            self.top_k, self.sparse = model.top_k, model.sparse_layer_count() / self.layers
            self.routed_width = model.latent_width() or model.dim
        self.mtp_layers = (
            model.mtp_layers if isinstance(model, MultiToken) and model.mtp_loss else 0
        )
        """The layers that the head runs for multi-token prediction, each taken as a mean layer."""
        self.beside_stream: int = self._model.width - model.dim
        """The elements for each token that go from block to block beside the residual stream."""
        self.vision = model.vision if config.data.patches else None
        """The tower, if it runs. Its weights are among the `first` either way."""
        self.pictures = self._picture_work()
        self.share, self.widths = cache(self._share), cache(self._widths)
        self.part_costs = cache(self._part_costs)

    @cached_property
    def forward_flops(self) -> float:
        """A forward pass's FLOPs for each token, where a sequence is one document."""
        mixing = (self.layers + self.mtp_layers) * self.mixing_flops
        return 2 * sum(self._sizes.values()) + mixing

    @cached_property
    def other_passes(self) -> float:
        """The forward passes that have no gradient, in units of the model's own."""
        passes = self.has_reference + self._has_prepass * (1 + self.has_reference)
        return passes + (self.teacher.forward_flops / self.forward_flops if self.teacher else 0)

    @cached_property
    def flops(self) -> float:
        """A step's FLOPs for each token, as MFU counts them."""
        sizes, mixing = self._sizes, (self.layers + self.mtp_layers) * self.mixing_flops
        every, trained = sum(sizes.values()), sum(sizes.get(k, 0) for k in self._shapes.params)
        patches = (self.config.data.patches or 0) / self.config.data.seq_len
        forward = (self.forward_flops + patches * self.pictures.forward) * (1 + self.other_passes)
        backward = 2 * (every + trained + mixing) + patches * self.pictures.backward
        return forward + (backward if self.has_backward else forward)

    def reward_bytes(self, devices: int) -> float:
        """The reward models' bytes on each of so many devices."""
        return sum(size / math.gcd(devices, dim) for size, dim in self._reward_models)

    def cache_pages(self, page_size: int) -> Iterator[tuple[int, CacheSpec]]:
        """One page of each pool of the KV cache, with its layer's reach."""
        for mixer in filter(None, (block.attention for block in self._model.blocks)):
            for page in mixer.cache_specs(1, page_size, self.config.train.dtype):
                yield mixer.reach, page

    def tokens(self, choice: Choice) -> int:
        """The tokens of a microbatch that one tensor parallel group works on."""
        tokens = self.batch_size * self.config.data.seq_len
        return tokens // choice.microbatches // choice.grid.shards("batch")

    def copies(self, grid: Grid) -> float:
        """The token copies that a device's experts receive, for each of its `tokens`."""
        return self.top_k / (grid.tensor if grid.fold else 1)

    def _part_costs(self, remat: str, microbatches: int) -> tuple[Cost, list[Cost], Cost]:
        """The costs by which a run balances its pipeline stages."""
        train = self.config.train.model_copy(update={"remat": remat, "microbatches": microbatches})
        data = self.config.data
        return part_costs(self._model, self._sizes, self._shapes, train, data.seq_len, data.patches)

    def _picture_work(self) -> PictureWork:
        if not (vision := self.vision):
            return PictureWork()
        largest = vision.max_pixels // vision.patch**2 if vision.resize == "native" else None
        keys = min(largest or vision.side**2, self.config.data.patches or 0)
        sizes, frozen = picture_sizes(self._model, vision), self._shapes.frozen
        forward, backward = flops_per_patch(sizes, vision, frozen, keys)
        mixing = backward - flops_per_patch(sizes, vision, frozen, 0)[1]
        return PictureWork(keys, forward, backward, round(mixing / 2 / vision.mixing_flops(keys)))

    def _share(self, part: str, grid: Grid) -> Share:
        stored = moments = trained = matrices = whole_trained = whole_matrices = largest = cast = (
            0.0
        )
        for weight, count in getattr(self, part):
            shards = math.prod(map(grid.shards, weight.names))
            own, whole = math.prod(weight.shape) / shards, math.prod(weight.local(grid))
            stored += count * weight.stored / shards
            moments += count * weight.moments / shards
            if weight.is_trained:
                trained, whole_trained = trained + count * own, whole_trained + count * whole
            if len(weight.shape) > 1:
                matrices, whole_matrices = matrices + count * own, whole_matrices + count * whole
                largest = max(largest, whole)
                cast += count * (weight.stored / shards if weight.is_packed else self.width * own)
        return Share(
            stored, moments, trained, matrices, whole_trained, whole_matrices, largest, cast
        )

    def _widths(self, grid: Grid) -> Widths:
        model, moe, spread = self.model, self.config.moe, grid.shards("experts")
        copies = self.copies(grid)
        if moe and spread > 1:  # The buffer has room for an uneven load.
            copies *= min(moe.headroom, spread, model.experts / self.top_k)  # type: ignore[attr-defined]
        inputs, outputs, inside, adapted = dict[tuple, float](), 0.0, 0.0, 0.0
        for weight, count in self.layer:
            if weight.module == "adapter" or len(weight.shape) < 2:
                continue
            if weight.is_expert:
                is_wide = weight.names[1] in FSDP_NAMES
                inside += count * copies * weight.local(grid)[2] * is_wide
                continue
            sides = zip(weight.shape, weight.names, strict=False)
            rows, columns = (size / (grid.tensor if name else 1) for size, name in sides)
            key = (weight.module, weight.shape[0], weight.names[0])  # They share their input.
            inputs[key] = max(inputs.get(key, 0), rows * min(count, 1))
            outputs += count * columns
            dropped = rows * (1 + 1 / self.width)  # A copy of the input, and its mask.
            adapted += count * (dropped * weight.has_dropout + columns * weight.has_dora)
        stream, each = model.dim / grid.tensor, 1 / grid.tensor / self.layers
        linear = (layer for layer in model.linear_layers() if isinstance(layer, RecurrentConfig))
        recurrent = each * sum(layer.heads * layer.head_dim for layer in linear)
        mixed = recurrent + each * model.heads * sum(layer.value_dim for layer in self.attention)
        outputs += inside + self.sparse * stream
        routed = self.sparse * copies * self.routed_width
        return Widths(
            stream, sum(inputs.values()), outputs, mixed, recurrent, routed, inside, adapted
        )


def _teacher(config: Config, abstract: AbstractState) -> Workload:
    teacher = Workload(as_run(config), abstract)
    teacher.has_backward = False
    return teacher


def _weights(abstract: AbstractState, model: Any) -> dict[str, Weight]:
    shapes, stored, moments = abstract.shapes, Counter[str | None](), Counter[str | None]()
    for field, tree in shapes._replace(teacher=None)._asdict().items():
        for path, like in jax.tree.leaves_with_path(tree):
            total = moments if field == "optimizer" else stored
            total[abstract.owner(path)] += like.size * like.dtype.itemsize

    def describe(name: str, like: Shape) -> Weight:
        layer, parts = model, name.split(".")
        for part in parts[:-1]:
            layer = layer[int(part)] if part.isdecimal() else getattr(layer, part)
        module = "adapter" if "adapter" in parts else ".".join(parts[2:-2])
        is_low_precision, shape = getattr(layer, "recipe", None) is not None, tuple(like.shape)
        names = (*abstract.names[name], *[None] * len(shape))[: len(shape)]
        is_matrix = len(shape) == 2 + ("experts" in names)
        if not (is_matrix and name.endswith((".kernel", ".table", ".a", ".b"))):  # In no matmul.
            shape = (math.prod(shape),)
        is_trained = name in shapes.params
        lora = getattr(layer, "adapter", None) if name.endswith(".kernel") else None
        options = (bool(lora and lora.dropout), bool(lora and lora.magnitude is not None))
        sizes = (stored[name], moments[name])
        return Weight(
            module, shape, names, is_trained, is_low_precision, is_packed(like), *sizes, *options
        )

    return {name: describe(name, like) for name, like in shapes.weights.items()}
