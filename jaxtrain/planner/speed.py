"""Estimates the seconds of a microbatch in each part of the model, and those of the update."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.parallel.fsdp import wire_dtype
from jaxtrain.parallel.mesh import AXES
from jaxtrain.parallel.rules import FSDP_NAMES
from jaxtrain.planner import hardware
from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.planner.hardware import LAUNCH_SECONDS, Hardware
from jaxtrain.planner.memory import saved_bytes
from jaxtrain.planner.tower import tower_seconds
from jaxtrain.planner.workload import Weight, Workload

HIDDEN = 0.8
"""The share of a transfer that compute can overlap. They compete for cores and for memory."""
PROGRAM_SECONDS = 1e-4
"""The dispatch time between two of a pipeline's programs."""
_FP8_STEP = 128
"""The experts' FP8 kernel serves widths that are multiples of this."""
_SMALL_KERNELS = 12
"""The elementwise kernels in a layer's forward pass."""
_RECURRENT_TRAFFIC = 12
"""The arrays of its output's size that linear attention's convolution and chunks read and write."""


class Passes(NamedTuple):
    forward: float
    inputs: float = 0.0
    """The backward pass to the input. `weights` is that to the weights."""
    weights: float = 0.0


Seconds = dict[str, Passes]
"""Seconds by kind of work. A transfer counts only while no compute overlaps it."""


def total(seconds: Seconds) -> Passes:
    return Passes(*map(sum, zip(*seconds.values(), strict=True)))


def exposed(transfer: float, work: float) -> float:
    return transfer - HIDDEN * min(transfer, work)


@cache
def _gradient_width(grid: Grid, axes: tuple[str, ...], dtype: str) -> int:
    """The bytes in which an element of a matrix's gradient is reduce-scattered over `axes`."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh(grid[: len(AXES)], AXES)):
        return jnp.dtype(wire_dtype(axes, dtype)).itemsize


class Speed:
    def __init__(self, work: Workload, machine: Hardware, is_fused: Callable[..., bool]) -> None:
        """`is_fused` says whether attention has a kernel, from a grid, tokens and a strategy."""
        self._work, self.machine, self._dtype = work, machine, work.config.train.dtype
        self._is_fused = is_fused
        self._compute, self._fsdp = cache(self._compute_of), cache(self._fsdp_of)

    def layer(self, choice: Choice) -> Seconds:
        work, machine, grid = self._work, self.machine, choice.grid
        own, last_matmul = self._compute(grid, work.tokens(choice), choice.context_strategy)
        seconds = dict(own)
        if choice.remat == "selective":
            seconds["recomputation"] = Passes(0, seconds["elementwise"].forward)
        elif choice.remat != "none":  # Nothing needs the last matmul's result again.
            again = total(seconds).forward * (1.6 if choice.remat == "streamed" else 1)
            seconds["recomputation"] = Passes(0, again - last_matmul)
        busy = total(seconds)
        seconds |= self._weights(choice, busy)
        if choice.offload_activations:
            away = machine.to_host(saved_bytes(work, choice))
            seconds["offloading"] = Passes(
                exposed(away, busy.forward), exposed(away, sum(busy[1:]))
            )
        if choice.is_pipelined and work.config.train.scan:
            is_split = choice.schedule in ("zero_bubble", "zbv")
            seconds["dispatch"] = Passes(
                PROGRAM_SECONDS, PROGRAM_SECONDS, PROGRAM_SECONDS * is_split
            )
        return self._passes(seconds)

    def first(self, choice: Choice) -> Seconds:
        """Any tower's seconds, and the embedding's, whose gradient is cleared, filled and added."""
        work, machine, grid = self._work, self.machine, choice.grid
        size = work.tokens(choice) * work.model.dim * work.width
        moving = machine.all_to_all(grid, grid.axes("embed"), size)
        moving += machine.gather(grid, grid.axes("vocab"), size)
        touched = machine.memory(2 * size)
        gradient = touched + machine.memory(16 * work.share("first", grid).trained)
        seconds = {"elementwise": Passes(touched, 0, gradient), "FSDP": Passes(moving, 0, moving)}
        if work.vision:
            forward, backward = tower_seconds(work, work.vision, choice, machine)
            seconds["tower"] = Passes(forward, 0, backward)
        return self._passes(seconds | self._replicas(work.share("first", grid).trained, choice, 0))

    def last(self, choice: Choice) -> Seconds:
        """The head's seconds. The fused loss gives its gradients in its forward pass."""
        work, machine, grid = self._work, self.machine, choice.grid
        tokens = work.tokens(choice)
        (rows, dim), is_trained = work.table.local(grid), work.table.is_trained
        count = (2 + is_trained + 2 * work.other_passes) if work.has_backward else 2
        matmuls = count * (1 + work.mtp_layers) * machine.matmul(tokens, dim, rows, self._dtype)
        axes = self._gathered_over(grid, "embed", choice.zero, choice.keep_gathered)
        own = self._gathered_over(grid, "embed", 0, choice.keep_gathered)
        back = _gradient_width(grid, own, self._dtype) * is_trained
        table = machine.gather(grid, axes, rows * dim * (work.width + back))
        hidden = 2 * machine.gather(grid, grid.axes("vocab"), tokens * dim * work.width)
        seconds = {"matmuls": matmuls, "FSDP": exposed(table, matmuls), "tensor": hidden}
        for kind, passes in self.layer(choice).items() if work.mtp_layers else ():
            seconds[kind] = seconds.get(kind, 0.0) + work.mtp_layers * sum(passes)
        replicas = self._replicas(work.share("last", grid).trained, choice, matmuls)
        return {kind: Passes(value) for kind, value in seconds.items()} | replicas

    def ending(self, choice: Choice, layers: float) -> dict[str, float]:
        """The seconds of the update and the gradient reduction, on a device with `layers`."""
        work, machine, grid = self._work, self.machine, choice.grid
        layer, ends = work.share("layer", grid), [work.share(p, grid) for p in ("first", "last")]
        ends = ends[: 1 if grid.pipeline > 1 else 2]
        trained = layers * layer.trained + sum(end.trained for end in ends)
        moments = layers * layer.moments + sum(end.moments for end in ends)
        share = 1 / grid.data if choice.zero else 1
        seconds = {"optimizer": machine.memory(share * (16 * trained + 2 * moments))}
        seconds["offloading"] = machine.to_host(share * moments * choice.offload_optimizer) * 1.2
        across = machine.gather(grid, ("data",), 4 * trained, layers)
        seconds["replicas"] = across * ((choice.zero in (1, 2)) + 2 * choice.is_pipelined)
        if choice.is_pipelined or work.config.train.scan:
            seconds["elementwise"] = machine.memory((4 + work.width) * layers * layer.matrices)
        if choice.keep_gathered:
            each = (work.width * layer.matrices + 4 * layer.trained) * grid.fsdp
            seconds["FSDP"] = machine.gather(grid, ("fsdp",), layers * each, 2 * layers)
        return seconds

    def transfer(self, choice: Choice) -> float:
        """The seconds to send a microbatch's activations to the next stage."""
        work, grid = self._work, choice.grid
        passed = work.widths(grid).stream + work.beside_stream / grid.tensor
        size = work.tokens(choice) * passed * work.width
        return self.machine.send(grid, "pipeline", size) + PROGRAM_SECONDS

    def matmul_passes(self, weight: Weight, grid: Grid, tokens: int) -> Passes:
        *stack, k, n = weight.local(grid)
        matmul, groups, dtype = self.machine.matmul, math.prod(stack), str(self._dtype)
        if weight.is_expert:
            tokens = math.ceil(tokens * self._work.copies(grid) / groups)
        if weight.is_low_precision and (not weight.is_expert or self._experts_take_fp8(k, n)):
            dtype = self._work.config.precision.matmul or dtype
        gradient = matmul(k, tokens, n, dtype, groups) if weight.is_trained else 0.0
        return Passes(
            matmul(tokens, k, n, dtype, groups), matmul(tokens, n, k, dtype, groups), gradient
        )

    def _experts_take_fp8(self, k: int, n: int) -> bool:
        """Whether a kernel multiplies experts of this shape in FP8. Otherwise it is emulated."""
        work, config = self._work, self._work.config
        is_adapted = any(each.is_expert and each.module == "adapter" for each, _ in work.layer)
        is_mosaic = not config.moe or config.moe.kernel in ("auto", "mosaic")
        has_kernel = is_mosaic and self.machine.is_hopper and work.width == 2
        fits = k % _FP8_STEP == n % _FP8_STEP == 0
        return config.precision.matmul == "fp8" and has_kernel and fits and not is_adapted

    def _passes(self, seconds: Seconds) -> Seconds:
        work = self._work
        if work.has_backward and not work.other_passes:
            return seconds
        forwards = (1 + work.other_passes) * (2 - work.has_backward)
        return {
            kind: Passes(forwards * each.forward, *(each[1:] if work.has_backward else ()))
            for kind, each in seconds.items()
        }

    def _compute_of(self, grid: Grid, tokens: int, strategy: str) -> tuple[Seconds, float]:
        """A layer's kernels and the transfers that they wait for, and its last matmul's time."""
        work, machine, w = self._work, self.machine, self._work.widths(grid)
        forward = inputs = weights = last = 0.0
        for weight, count in work.layer:
            if len(weight.shape) > 1:
                one = self.matmul_passes(weight, grid, tokens)
                uses = count * (1 + (weight.has_dora and weight.has_dropout))
                forward, inputs = forward + uses * one.forward, inputs + uses * one.inputs
                weights += count * one.weights
                is_last = weight.names[-2] in ("mlp", "expert_mlp") and weight.module != "adapter"
                last += count * one.forward * is_last
        flops = work.mixing_flops * tokens / grid.tensor
        is_fused = self._is_fused(grid, tokens, strategy)
        share = hardware.ATTENTION if is_fused else hardware.UNFUSED_ATTENTION
        mixing = machine.compute(flops, self._dtype, share)
        # Each matmul's input is written and its output read. Rounding them takes as much again.
        around = 4 * (w.stream + w.routed) + _RECURRENT_TRAFFIC * w.recurrent
        touched = (w.inputs + w.outputs + around) * tokens * work.width
        touched *= 2 if work.config.precision.matmul else 1
        small = machine.memory(touched) + _SMALL_KERNELS * LAUNCH_SECONDS
        seconds = {
            "matmuls": Passes(forward, inputs, weights),
            "attention": Passes(mixing, 2.5 * mixing),
            "elementwise": Passes(small, 2 * small),
        }
        stream = tokens * work.model.dim * work.width
        if grid.tensor > 1:  # Around attention and the MLP. The backward gathers both again.
            pairs = 2 - work.sparse * grid.fold
            way = pairs * machine.gather(grid, ("tensor",), stream)
            seconds["tensor"] = Passes(2 * way, 2 * way, exposed(way, weights))
        if grid.context > 1 and work.attending:
            seconds["context"] = self._context_parallel(grid, tokens, strategy, mixing)
        if axes := grid.axes("experts") if work.sparse else ():
            sent = tokens * work.routed_width * work.width * work.copies(grid)
            trip = 2 * work.sparse * machine.ragged_all_to_all(grid, axes, sent)
            is_chunked = bool(work.config.moe and work.config.moe.chunks > 1)
            seconds["experts"] = Passes(*[exposed(trip, forward * is_chunked)] * 2)
        return seconds, last

    def _context_parallel(self, grid: Grid, tokens: int, strategy: str, mixing: float) -> Passes:
        work, machine, model, devices = self._work, self.machine, self._work.model, grid.context
        layer = Counter(work.attention).most_common(1)[0][0]
        head = tokens * (layer.key_dim + layer.value_dim) * work.width * work.attending
        kv_heads = math.lcm(layer.kv_heads, grid.tensor) // grid.tensor
        if strategy == "ring":  # The backward pass sends float32 gradients too.
            turns = (devices - 1) * machine.send(grid, "context", head * kv_heads)
            merges = devices * machine.memory(12 * tokens * work.widths(grid).mixed)
            back = exposed(turns * (1 + 4 / work.width), 2.5 * mixing)
            return Passes(exposed(turns, mixing) + merges, back + merges)
        if strategy == "all_gather":
            once = machine.gather(grid, ("context",), head * kv_heads * devices)
        else:
            heads = model.heads / grid.tensor + math.lcm(kv_heads, devices)
            once = machine.all_to_all(grid, ("context",), head * heads)
        return Passes(once, once)

    def _weights(self, choice: Choice, busy: Passes) -> Seconds:
        gather, scatter = self._fsdp(choice.grid, choice.zero, choice.keep_gathered)
        back = exposed(gather + scatter, busy.inputs + busy.weights)
        late = back * scatter / (gather + scatter) if scatter else 0.0
        seconds = {"FSDP": Passes(exposed(gather, busy.forward), back - late, late)}
        layer, left = self._work.share("layer", choice.grid), busy.inputs + busy.weights - scatter
        if choice.microbatches > 1:
            kept = layer.trained * (choice.grid.fsdp if choice.keep_gathered else 1)
            seconds["accumulation"] = Passes(0, 0, self.machine.memory(12 * kept))
        return seconds | self._replicas(layer.trained, choice, max(left, 0))

    def _replicas(self, trained: float, choice: Choice, busy: float) -> Seconds:
        """The data parallel reduction, which outside a pipeline follows every microbatch."""
        if choice.grid.data == 1 or choice.is_pipelined or not self._work.has_backward:
            return {}
        scatter = self.machine.gather(choice.grid, ("data",), 4 * trained, 4)
        return {"replicas": Passes(0, 0, exposed(scatter * (1 if choice.zero > 1 else 2), busy))}

    def _fsdp_of(self, grid: Grid, zero: int, keep_gathered: bool) -> tuple[float, float]:
        """The seconds to all-gather a layer's weights, and to reduce-scatter their gradients."""
        work, machine, gather, scatter = self._work, self.machine, 0.0, 0.0
        for weight, count in work.layer:
            for name in (name for name in weight.names if name in FSDP_NAMES):
                size = count * math.prod(weight.local(grid))
                axes = self._gathered_over(grid, name, zero, keep_gathered)
                is_fp8 = weight.is_low_precision and work.config.precision.matmul == "fp8"
                moved = size * (1 if is_fp8 else work.width)
                gather += machine.gather(grid, axes, moved, count)
                own = self._gathered_over(grid, name, 0, keep_gathered)
                is_narrow = len(weight.shape) > 1 and all(weight.names)
                width = _gradient_width(grid, own, self._dtype) if is_narrow else 4
                scatter += machine.gather(grid, own, width * size, count) * weight.is_trained
        return gather, scatter

    def _gathered_over(self, grid: Grid, name: str, zero: int, is_kept: bool) -> tuple[str, ...]:
        axes = (*grid.axes(name), "data") if zero == 3 else grid.axes(name)
        return tuple(axis for axis in axes if not (is_kept and axis == "fsdp"))
