"""What each part of a model costs for each token, in FLOPs and in elements held, and the plan."""

from collections.abc import Iterable

from jaxtrain.models.decoder import Decoder
from jaxtrain.models.layers.weights import named_weights
from jaxtrain.models.plain_module import blocks_of
from jaxtrain.models.protocol import CountsFlops
from jaxtrain.models.towers.work import flops_per_patch, picture_sizes
from jaxtrain.training.abstract_state import AbstractState
from jaxtrain.training.config import TrainConfig
from jaxtrain.training.pipeline.config import PipelineConfig
from jaxtrain.training.pipeline.plan import Plan, make_plan
from jaxtrain.training.pipeline.simulate import Cost
from jaxtrain.training.state import TrainState

# For each microbatch, the table's gradient is cleared, filled and added: 16 bytes for each element.
# An H100 does about 200 FLOPs while it moves a byte.
_FLOPS_OF_A_TABLE_ELEMENT = 16 * 200


def plan_stages(
    abstract: AbstractState,
    config: PipelineConfig,
    ranks: int,
    train: TrainConfig,
    seq_len: int,
    patches: int | None = None,
) -> Plan:
    model = abstract.model()
    if isinstance(model, CountsFlops):
        costs = part_costs(model, model.matrix_sizes(), abstract.shapes, train, seq_len, patches)
    else:  # A block is taken to cost as much as it has weights.
        blocks = map(named_weights, blocks_of(model))
        sizes = (max(1, sum(w.size for w in weights.values())) for weights in blocks)
        costs = Cost(0, 0, 0, 0), [Cost(size, size, size, 1) for size in sizes], Cost(0, 0, 0, 0)
    return make_plan(config, ranks, train.microbatch_count, *costs)


def part_costs(
    model: CountsFlops,
    sizes: dict[str, float],
    shapes: TrainState,
    train: TrainConfig,
    seq_len: int,
    patches: int | None = None,
) -> tuple[Cost, list[Cost], Cost]:
    """The costs of the embedding, each block and the head. `sizes` are `model.matrix_sizes()`.

    The embedding's has the tower's, for a sequence's `patches`.
    """
    stream, arrays = model.width, shapes.weights
    by_layer: list[dict[str, float]] = [{} for _ in model.blocks]
    for name, size in sizes.items():
        if name.startswith("blocks."):
            by_layer[int(name.split(".")[1])][name] = 2 * size

    def widths(names: Iterable[str]) -> tuple[float, float]:
        """The widths of these matrices' inputs, of which some are shared, and of their outputs."""
        sides = {name: arrays[name].shape[-2:] for name in names}
        ins = {(name.split(".")[2], i): sizes[name] / o for name, (i, o) in sides.items()}
        return sum(ins.values()), sum(sizes[name] / i for name, (i, _) in sides.items())

    def block(layer: int) -> Cost:
        matmuls, mixing = sum(by_layer[layer].values()), model.mixing_flops(layer, seq_len)
        again = matmuls + mixing if train.remat in ("full", "streamed") else 0
        trained = [name for name in by_layer[layer] if name in shapes.params]
        # The backward of a loop over chunks, or of split experts, is one operation, and so it gives
        # its weights' gradients with its input's.
        late = [name for name in trained if not train.chunk and ".experts." not in name]
        weights, every = (sum(2 * sizes[name] for name in names) for names in (late, trained))
        inputs = matmuls + 2 * mixing + again + every - weights
        outs = widths(name for name in by_layer[layer] if ".adapter." not in name)[1]
        held = _held(train, outs, stream)
        return Cost(matmuls + mixing, inputs, weights, held, max(0, sum(widths(late)) - held))

    head, has_gradient = output_head(sizes, shapes)
    table = sizes[head]
    starts, ends = model.kept_to_ends()
    others = [name for name in sizes if name != head and name.split(".")[0] in ends]
    beside = sum(2 * sizes[name] * (3 if name in shapes.params else 2) for name in others)
    last = Cost(2 * table * (3 if has_gradient else 2) + beside, 0.0, 0.0, 0.0)
    early = [name for name in arrays if name.split(".")[0] in starts and name != "embedding.table"]
    trained = [name for name in early if name in shapes.params]
    forward, backward = (sum(2 * sizes.get(k, 0) for k in names) for names in (early, trained))
    elements = sum(arrays[name].size for name in trained if name.endswith(".table"))
    elements += table if "embedding.table" in shapes.params else 0
    moving = min(_FLOPS_OF_A_TABLE_ELEMENT / (train.microbatch_size * seq_len), 2) * elements
    first = Cost(forward, 0.0, backward + moving, 0.0)
    if patches and isinstance(model, Decoder):
        seeing = _patch_cost(model, shapes, train, patches)
        first = Cost(*(a + b * patches / seq_len for a, b in zip(first, seeing, strict=True)))
    return first, [block(layer) for layer in range(len(by_layer))], last


def _patch_cost(model: Decoder, shapes: TrainState, train: TrainConfig, patches: int) -> Cost:
    """A patch's, in a picture of the size that the tower's positions cover."""
    config = model.config.vision
    assert config is not None
    sizes, keys = picture_sizes(model, config), min(config.side**2, patches)
    forward, backward = flops_per_patch(sizes, config, shapes.frozen, keys)
    if not any(name.startswith("tower.") for name in shapes.params):
        return Cost(forward, 0.0, backward, 0.0)
    again = forward if train.remat in ("full", "streamed") else 0
    held = _held(train, 5 * config.dim + config.mlp_dim, config.dim)
    return Cost(forward, 0.0, backward + again, config.depth * held)


def _held(train: TrainConfig, outs: float, stream: float) -> float:
    """What a block saves for its backward pass, given the widths of its matmuls' outputs."""
    return {"none": 1.5 * outs, "selective": outs}.get(train.remat_policy, 0) + stream


def output_head(sizes: dict[str, float], shapes: TrainState) -> tuple[str, bool]:
    """The output head's table, and whether it needs a gradient, as it does for an adapter's."""
    head = next(name for name in sizes if name.endswith(".table"))
    return head, any(name.startswith(head.removesuffix("table")) for name in shapes.params)
