"""Runs a model's blocks under activation checkpointing and scan. Neither changes the result."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import Offloadable, checkpoint_name
from jax.typing import DTypeLike

from jaxtrain.core.errors import UserError
from jaxtrain.core.stacks import stack
from jaxtrain.core.types import PyTree
from jaxtrain.core.user_code import describe
from jaxtrain.models.block import Block
from jaxtrain.models.frozen_blocks import widened
from jaxtrain.models.layers import fp8_matmuls, linear, router
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.layers.mlp import MLP
from jaxtrain.models.layers.moe import Experts
from jaxtrain.models.layers.router import Aux
from jaxtrain.models.layers.weights import (
    cast_matrices,
    check_arrays_unchanged,
    is_mutable,
    named_weights,
    names_of,
)
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.parallel.fsdp import Gathered, fsdp_axes
from jaxtrain.parallel.offload import HOST
from jaxtrain.parallel.prefetch import scan_with_prefetch
from jaxtrain.parallel.rules import by_whole_experts
from kernels_pallas import attention, linear_attention

RunBlock: TypeAlias = Callable[[nnx.Module, PyTree, PyTree, jax.Array | int], tuple[PyTree, Aux]]
"""`(block, hidden, context, layer)` to the block's output and its auxiliary outputs."""

_INPUT = "block_input"
_SAVED = {
    "selective": (router.CHOICES, linear.OUTPUTS, attention.RESIDUALS, linear_attention.RESIDUALS),
    "full": (router.CHOICES,),
    "streamed": (router.CHOICES,),
}
_ON_COPIES = "under remat or scan, in stages, or in a jaxtrain.Model, each block runs by itself"


def execute_blocks(
    run_block: RunBlock,
    blocks: Sequence[nnx.Module],
    hidden: PyTree,
    context: PyTree,
    execution: Execution,
    first_layer: jax.Array | int = 0,
    inputs: Sequence[jax.Array] = (),
    after: Mapping[int, Callable[[PyTree], PyTree]] | None = None,
) -> tuple[PyTree, list[Aux]]:
    """Applies `run_block` to each block in turn, and gives each one's auxiliary outputs too.

    With `inputs`, each block is given its own of them beside its input, as a pair. `after` has
    functions that the outputs of some blocks go through, by index. No scan runs past one.
    """
    variables, between = [_mutable_variables(block) for block in blocks], after or {}
    _check_separable(variables, hidden)
    given: Sequence[jax.Array | None] = inputs or [None] * len(blocks)

    def apply(
        block: nnx.Module, own: jax.Array | None, hidden: PyTree, context: PyTree, layer: jax.Array
    ) -> tuple:
        if execution.chunk_tokens:  # A weight's gradient is summed over the chunks in its dtype.
            block = widened(block)
        before, old = named_weights(block), _mutable_values(block)
        hidden = hidden if own is None else (hidden, own)
        hidden = jax.tree.map(lambda x: checkpoint_name(x, _INPUT), hidden)
        hidden, aux = run_block(block, hidden, context, first_layer + layer)
        if sown := sorted((after := named_weights(block)).keys() - before.keys()):
            raise UserError(f"{_ON_COPIES}, so what it sows, {sown[0]}, would be lost; put it in x")
        check_arrays_unchanged(before, after)
        # Flax refuses a write from another trace, so a variable that has not changed gets none.
        pairs = zip(_mutable_values(block), old, strict=True)
        return hidden, (aux, [None if new is was else new for new, was in pairs])

    def checkpointed(prevent_cse: bool) -> Callable[..., tuple]:
        if execution.remat == "none":
            return apply
        policy = _policy(execution, isinstance(blocks[0], Block))
        return jax.checkpoint(apply, policy=policy, prevent_cse=prevent_cse)

    # Under `jit`, like blocks are traced once. A loop by itself keeps XLA from undoing the remat.
    alone, in_loop = (jax.jit(checkpointed(prevent_cse)) for prevent_cse in (True, False))

    def body(hidden: PyTree, turn: tuple[list, jax.Array]) -> tuple[PyTree, list]:
        results = []
        for offset, (block, own) in enumerate(turn[0]):
            hidden, result = in_loop(block, own, hidden, context, turn[1] + offset)
            results.append(result)
        return hidden, results

    def scanned(hidden: PyTree, first: int, period: int, repeats: int) -> tuple[PyTree, list]:
        if repeats == 1:
            hidden, result = alone(blocks[first], given[first], hidden, context, first)
            return hidden, [result]
        starts = range(first, first + period * repeats, period)
        dtype = jax.tree.leaves(hidden)[0].dtype
        turns = (
            [(_for_stacking(blocks[at], dtype), given[at]) for at in range(start, start + period)]
            for start in starts
        )
        stacked = jax.tree.map(lambda *weights: stack(weights), *turns)
        if execution.remat in ("selective", "full"):
            for block, _ in stacked:
                _mark_for_prefetch(block)
        hidden, by_turn = scan_with_prefetch(body, hidden, (stacked, jnp.array(starts)))
        by_block = (jax.tree.map(itemgetter(turn), by_turn) for turn in range(repeats))
        return hidden, [result for turn in by_block for result in turn]

    results = []
    for cycle in _cycles(blocks, execution.scan, between):
        hidden, done = scanned(hidden, *cycle)
        results += done
        if function := between.get(len(results) - 1):
            hidden = function(hidden)
    for own, (_, values) in zip(variables, results, strict=True):
        for variable, value in zip(own, values, strict=True):
            if value is not None:
                variable.set_value(value)
    return hidden, [aux for aux, _ in results]


def as_computed(block: nnx.Module, dtype: DTypeLike) -> nnx.Module:
    """A built-in block with its matrices cast. A user's may multiply in any dtype, so it stays."""
    return cast_matrices(block, dtype) if isinstance(block, Block) else block


def _for_stacking(block: nnx.Module, dtype: DTypeLike) -> nnx.Module:
    """A block with its matrices cast and its experts' joined, which the stack's copy does too."""

    def is_experts(node: object) -> bool:
        return isinstance(node, Experts)

    def join(node: PyTree) -> PyTree:
        return node.joined() if is_experts(node) else node

    return jax.tree.map(join, as_computed(block, dtype), is_leaf=is_experts)


def _mark_for_prefetch(block: nnx.Module) -> None:
    """Marks the matrices of a stack of built-in blocks that FSDP is to gather a turn early.

    A dense MLP's are left out. They are most of a layer's memory, and attention hides them.
    """
    if not isinstance(block, Block):
        return
    layer: Any
    for path, layer in nnx.iter_modules(block):
        is_left_out = path[:1] == ("mlp",) and isinstance(block.mlp, MLP)
        if is_left_out or not getattr(layer, "takes_gathered", False) or layer.kernel is None:
            continue
        kernels, adapter = layer.kernel.get_value(), getattr(layer, "adapter", None)
        has_dora = getattr(adapter, "magnitude", None) is not None
        if has_dora or is_packed(kernels) or getattr(layer, "recipe", None):
            continue  # These need the shards themselves, for their norms or their scales.
        names = by_whole_experts(kernels.shape[1:], names_of(layer.kernel))
        if fsdp_axes(names) and "experts" not in names:
            layer.kernel.set_value(Gathered(kernels, names))


def _mutable_variables(block: nnx.Module) -> list[nnx.Variable]:
    return [node for _, node in nnx.iter_graph(block) if is_mutable(node)]


def _mutable_values(block: nnx.Module) -> list[jax.Array]:
    return [variable.get_value() for variable in _mutable_variables(block)]


def _check_separable(variables: list[list[nnx.Variable]], hidden: PyTree) -> None:
    if {isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(hidden)} != {True}:
        raise UserError(f"{_ON_COPIES}, so its input must be arrays; found {describe(hidden)}")
    if len({id(variable) for own in variables for variable in own}) < sum(map(len, variables)):
        raise UserError(
            f"{_ON_COPIES}, and some share a dropout layer, or a variable that changes; give "
            "each its own"
        )


def _policy(execution: Execution, is_built_in: bool) -> Callable:
    """What a checkpointed block saves. A user's names nothing, so `selective` keeps its matmuls."""
    policies, saved = jax.checkpoint_policies, _SAVED[execution.remat]
    keeps_dots = execution.remat == "selective" and not is_built_in
    if not execution.offloads:
        named = policies.save_only_these_names(fp8_matmuls.SCALES, *saved)
        return policies.dots_saveable if keeps_dots else named
    named = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=(fp8_matmuls.SCALES,),
        names_which_can_be_offloaded=(_INPUT, *saved),
        offload_src="device",
        offload_dst=HOST,
    )

    def policy(*equation: object, **params: object) -> object:
        is_kept = keeps_dots and policies.dots_saveable(*equation, **params)
        return Offloadable("device", HOST) if is_kept else named(*equation, **params)

    return policy


def _cycles(
    blocks: Sequence[nnx.Module], scan: bool, lasts: Collection[int] = ()
) -> Iterator[tuple[int, int, int]]:
    """Cuts the blocks into patterns that repeat, each as its first block, period and repeats.

    One ends at each of the blocks `lasts`.
    """
    flat = map(jax.tree.flatten, blocks)
    structures = [(structure, [*map(jnp.shape, leaves)]) for leaves, structure in flat]
    kinds, first = [structures.index(structure) for structure in structures], 0
    while rest := kinds[first : 1 + min((n for n in lasts if n >= first), default=len(kinds))]:
        period, repeats = 1, 1
        for length in range(1, len(rest) // 2 + 1) if scan else ():
            count = 1
            while rest[count * length : (count + 1) * length] == rest[:length]:
                count += 1
            if count > 1 and count * length > period * repeats:
                period, repeats = length, count
        yield first, period, repeats
        first += period * repeats
