"""The bytes that a layout takes on a device, estimated.

The factors that are not counts of arrays were fitted to XLA's figures for H100s.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jaxtrain.planner.choice import Choice
from jaxtrain.planner.stored_scores import stored_score_bytes
from jaxtrain.planner.tower import in_tower, saved_by_tower
from jaxtrain.planner.workload import Share, Workload
from jaxtrain.training.config import CHUNK_TOKENS
from kernels_pallas.cross_entropy.mosaic import chunk_tokens

Bytes = dict[str, float]

_GRADIENT_COPIES = 0.75
"""The activations' gradients that a layer has at once, over all that its forward pass makes."""
_EXPERT_BUFFERS = 3.0
_RECURRENT_SAVED, _RECURRENT_BUFFERS = 4.0, 10.0
"""Linear attention's convolved operands, and its chunks' states and gradients, over its output."""
_KEPT_WHOLE = 0.5
"""In an unrolled step, XLA keeps some of the inputs that `tensor` has gathered."""


class Rank(NamedTuple):
    """The layers and activations of a pipeline rank, or of every device if there is no pipeline."""

    layers: float
    held: float
    """The most bytes of activations that are saved at once."""
    is_first: bool = True
    is_last: bool = True


def saved_bytes(work: Workload, choice: Choice) -> float:
    """The activation bytes that a layer saves of a microbatch for its backward pass."""
    w, remat = work.widths(choice.grid), choice.remat
    if remat == "none":
        of_inputs = 1 / work.width if work.config.precision.matmul == "fp8" else 1
        elements = w.outputs + w.mixed + (w.inputs - w.mixed) * of_inputs + w.routed
        elements += w.adapted + w.mixed * work.normalises_heads + 3 * w.stream * work.sparse
        elements += _RECURRENT_SAVED * w.recurrent
        if choice.grid.tensor > 1 and not (work.config.train.scan or choice.is_pipelined):
            elements += _KEPT_WHOLE * work.model.dim
        if work.sparse and work.config.train.scan and not choice.is_pipelined:
            widened = 4 * work.share("layer", choice.grid).matrices  # The experts keep float32.
            elements += widened / work.tokens(choice) / work.width
    elif remat == "selective":
        elements = w.outputs + w.mixed + w.routed * (choice.grid.shards("experts") > 1)
    else:
        elements = w.stream
    return elements * work.tokens(choice) * work.width * work.has_backward


def deferred_bytes(work: Workload, choice: Choice) -> float:
    """The bytes that a layer keeps between its input gradient and its weight gradients."""
    w = work.widths(choice.grid)
    dense = (w.inputs + w.outputs) * (1 - work.sparse * 0.5) if choice.remat != "streamed" else 0
    return dense * work.tokens(choice) * work.width


def state_bytes(work: Workload, choice: Choice, rank: Rank) -> Bytes:
    """What a device holds between two steps, by kind."""
    grid, by_zero = choice.grid, choice.grid.data if choice.zero == 3 else 1
    total, taught = _held(work, choice, rank), 0.0
    if teacher := work.teacher:
        share = rank._replace(layers=rank.layers * teacher.layers / work.layers)
        taught = _held(teacher, choice, share).stored / by_zero
    moments = total.moments / (grid.data if choice.zero else 1)
    return {
        "weights": total.stored / by_zero,
        "optimizer": moments * (1 - choice.offload_optimizer),
        "teacher": taught,
        "reward models": work.reward_bytes(grid.size),
    }


def device_bytes(work: Workload, choice: Choice, rank: Rank, domains: int) -> Bytes:
    """A device's bytes by kind, at their peak. The experts span `domains` NVLink domains."""
    grid, width = choice.grid, work.width
    layer, ends = work.share("layer", grid), _ends(work, choice, rank)
    total = _held(work, choice, rank)
    by_zero = [grid.data if choice.zero >= stage else 1 for stage in range(4)]
    moments = total.moments / by_zero[1]
    in_transit = 2 * max(part.moments for part in (layer, *ends)) / by_zero[1]
    in_transit = min(in_transit, moments * choice.offload_optimizer)
    state = state_bytes(work, choice, rank)
    held = rank.held + rank.is_last * work.mtp_layers * saved_bytes(work, choice)
    if choice.offload_activations:
        held = min(held, saved_bytes(work, choice))
    # These are kept through all the layers, and have a gradient.
    held += 2 * work.beside_stream / grid.tensor * work.tokens(choice) * width
    # In one program, XLA scatters the gradients as soon as the moments are.
    gradients = 4 * total.trained * work.has_backward / (1 if choice.is_pipelined else by_zero[1])
    backward, gathered = _in_backward(work, choice), _gathered(work, choice)
    if domains > 1:  # The dense exchange between them holds one device's copies from each.
        copies = work.copies(grid) * work.tokens(choice)
        backward += domains * copies * work.routed_width * width
    loss = _in_loss(work, choice) * rank.is_last
    head = 4 * work.share("last", grid).trained or 4 * work.share("first", grid).trained

    def phase(grads: float, copies: float, activations: float, temporary: float) -> Bytes:
        kinds = ("gradients", "weights' copies", "activations", "temporaries")
        return state | dict(zip(kinds, (grads, copies, activations, temporary), strict=True))

    if choice.is_pipelined:
        cast = rank.layers * layer.cast * (width < 4)
        sums = gradients
        if choice.keep_gathered:
            tables = sum(end.stored for end in ends) * (grid.fsdp > 1)
            cast, sums = rank.layers * layer.cast + tables, sums * grid.fsdp
            cast *= grid.fsdp
        phases = [
            phase(sums, cast + gathered, held, backward),
            phase(sums, cast, held, loss),
            phase(sums + gradients, cast, 0, 0),
        ]
    else:
        sums = gradients * (choice.microbatches > 1)
        if work.config.train.scan:  # The layers' weights are stacked, and so are their gradients.
            cast = rank.layers * layer.cast / by_zero[3]
            early = width * rank.layers * layer.trained * work.has_backward / by_zero[2]
            late = early + 4 * sum(end.trained for end in ends) / by_zero[1]
        else:
            cast, early, late = 0.0, 0.0, gradients * (choice.microbatches == 1)
        phases = [
            phase(sums, cast, held, loss),
            phase(sums + early + head / by_zero[2], cast + gathered, held, backward),
            phase(sums + late, 0, 0, in_transit),
        ]
        if not work.config.train.scan:
            phases.append(phase(sums + late, gathered, held / rank.layers, backward))
    if work.vision and rank.is_first:  # Its backward pass comes last, when the others' are done.
        waiting = held if choice.is_pipelined else min(held, saved_by_tower(work, choice))
        cast, done = (cast, sums) if choice.is_pipelined else (0.0, sums + late)
        phases.append(phase(done, cast, waiting, in_tower(work, choice)))
    if teacher := work.teacher:  # It runs first, a layer at a time.
        copies = teacher.width * teacher.share("layer", grid).whole_matrices
        stacked = teacher.layers * teacher.share("layer", grid).cast * work.config.train.scan
        phases.append(phase(sums, copies + stacked, 0, _in_backward(teacher, choice) / 2))
    return max(phases, key=lambda kinds: sum(kinds.values()))


def host_bytes(work: Workload, choice: Choice, rank: Rank) -> float:
    """The bytes that one device offloads to host memory."""
    moments = _held(work, choice, rank).moments
    moments /= choice.grid.data if choice.zero else 1
    return moments * choice.offload_optimizer + rank.held * choice.offload_activations


def _held(work: Workload, choice: Choice, rank: Rank) -> Share:
    ends = ((end, 1) for end in _ends(work, choice, rank))
    return _total([(work.share("layer", choice.grid), rank.layers), *ends])


def _ends(work: Workload, choice: Choice, rank: Rank) -> list[Share]:
    ends = {"first": rank.is_first, "last": rank.is_last}
    return [work.share(part, choice.grid) for part, is_held in ends.items() if is_held]


def _total(parts: Iterable[tuple[Share, float]]) -> Share:
    return Share(*map(sum, zip(*([x * n for x in share] for share, n in parts), strict=True)))


def _in_backward(work: Workload, choice: Choice) -> float:
    """The temporary bytes of one layer's backward pass, beside the saved activations."""
    grid, w, tokens = choice.grid, work.widths(choice.grid), work.tokens(choice)
    every = w.inputs + w.outputs + w.routed + w.adapted
    chunk = work.config.train.chunk_tokens or CHUNK_TOKENS
    again = every * tokens * work.width - saved_bytes(work, choice)
    elements = _GRADIENT_COPIES * (w.inputs + w.outputs) + _EXPERT_BUFFERS * w.routed + w.inside
    elements += 2 * w.stream * grid.tensor * (grid.tensor > 1) + _RECURRENT_BUFFERS * w.recurrent
    whole = max(again, 0) + elements * tokens * work.width
    scores = stored_score_bytes(work, choice)
    attention = scores + (4 * w.stream + 6 * w.mixed) * tokens * work.width
    if choice.remat != "streamed" or tokens <= chunk * grid.tensor:
        return max(whole, attention) if scores else whole
    return attention + whole * chunk * grid.tensor / tokens


def _gathered(work: Workload, choice: Choice) -> float:
    """A layer's gathered matrices, and their gradients before they are scattered."""
    layer = work.share("layer", choice.grid)
    at_once = min(layer.whole_trained, (3 if work.sparse else 2) * layer.largest)
    ahead = 0.0
    is_scanned = work.config.train.scan and not choice.is_pipelined
    if is_scanned and choice.remat in ("selective", "full") and choice.grid.shards("embed") > 1:
        # The next layer's weights and the last one's gradients, but for a dense MLP's.
        ahead = 2 * max(layer.whole_matrices - 3 * layer.largest * (not work.sparse), 0)
    return work.width * (layer.whole_matrices + ahead) + 4 * at_once


def _in_loss(work: Workload, choice: Choice) -> float:
    (rows, dim), tokens, width = work.table.local(choice.grid), work.tokens(choice), work.width
    chunk = min(tokens, chunk_tokens(rows))
    gradient = 4 * rows * dim * work.table.is_trained
    scattering = 2 * gradient * (choice.grid.shards("embed") > 1)  # It is transposed first.
    kept = work.mtp_layers * gradient  # Each depth's loss has its own gradient of the table.
    if teacher := work.teacher:  # Its table, its hidden states and a chunk of its logits.
        kept += width * (rows + tokens) * teacher.model.dim + 4 * rows * chunk
    return (
        kept + max(gradient + width * rows * (dim + chunk), scattering) + 3 * width * tokens * dim
    )
