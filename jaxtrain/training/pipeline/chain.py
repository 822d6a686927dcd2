"""A model as a chain of programs: its embedding, runs of its blocks, and its head."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.core.user_code import describe
from jaxtrain.models.layers.weights import named_weights
from jaxtrain.models.plain_module import blocks_of, methods_of
from jaxtrain.models.protocol import Part
from jaxtrain.parallel.rules import constrain, spec
from jaxtrain.parallel.sub_meshes import SubMeshes
from jaxtrain.training.loss import Loss, named_terms, unrouted
from jaxtrain.training.objectives import TEACHER
from jaxtrain.training.pipeline.compiled_stage import CompiledStage, Feed, Function, Result

Purpose = Literal["train", "evaluate", "score", "teach"]
"""What a pass is for. "teach" stops before a teacher's head, which the student's head runs."""


class Link(NamedTuple):
    """One program of a stage: the embedding, consecutive blocks, or the head."""

    part: Literal["embed", "blocks", "head"]
    stage: int
    layers: range
    names: tuple[str, ...]
    """The paths of its weights. Like links have theirs in the same order."""


Chain = tuple[tuple[Link, CompiledStage], ...]


def links_of(model: nnx.Module, stages: tuple[range, ...], one_by_one: bool) -> list[Link]:
    """The stages' links. A weight that neither end keeps, such as a tied table, goes to both."""
    blocks = blocks_of(model)
    outer = [name for name in named_weights(model) if not name.startswith("blocks.")]
    ends = model.kept_to_ends() if hasattr(model, "kept_to_ends") else ((), ())
    last, first = (tuple(k for k in outer if k.split(".")[0] not in other) for other in ends)
    links, length = [Link("embed", 0, range(0), first)], 1 if one_by_one else len(blocks)
    for stage, layers in enumerate(stages):
        for run in (layers[at : at + length] for at in range(0, len(layers), length)):
            names = (f"blocks.{at}.{name}" for at in run for name in named_weights(blocks[at]))
            links.append(Link("blocks", stage, run, tuple(names)))
    return [*links, Link("head", len(stages) - 1, range(len(blocks), len(blocks)), last)]


def trace_chain(
    loss: Loss,
    meshes: SubMeshes,
    links: list[Link],
    purpose: Purpose,
    weights: dict[str, Shape],
    feed: Feed,
) -> Chain:
    """Traces each kind of link once, from the shapes on a lane."""
    model = loss.abstract.model()
    differentiated = loss.abstract.gradients if purpose == "train" else {}
    with jax.sharding.use_abstract_mesh(meshes.whole.abstract_mesh):
        hidden = spec(*methods_of(model).hidden_axes)
    known: dict[Hashable, CompiledStage] = {}
    chain, x, pulls_back = [], None, False
    for link in links:
        own = [weights[name] for name in link.names]
        trained = [at for at, name in enumerate(link.names) if name in differentiated]
        structure = jax.tree.structure(([blocks_of(model)[at] for at in link.layers], x))
        kind = (link.part, structure, *own, *jax.tree.leaves(x), *trained, pulls_back)
        if kind not in known:
            inputs = (own, feed if link.part == "head" else feed._replace(scores={}), x)
            split = None if (link.part, purpose) == ("head", "score") else hidden
            function = _function(loss, link, purpose)
            offloads = loss.execution.offloads and link.part == "blocks"
            known[kind] = CompiledStage(
                meshes, function, inputs, trained, split, pulls_back, offloads
            )
        chain.append((link, known[kind]))
        x, pulls_back = known[kind].output, pulls_back or bool(trained)
    return tuple(chain)


def _function(loss: Loss, link: Link, purpose: Purpose) -> Function:
    # Activations are offloaded between the programs, and not inside them.
    loss = replace(loss, execution=replace(loss.execution, offloads=False))

    def run(weights: list, feed: Feed, x: PyTree) -> Result:
        def microbatch(array: jax.Array) -> jax.Array:
            parts = array.reshape(-1, loss.microbatches, *array.shape[1:])
            return constrain(parts[:, feed.microbatch], "rows")

        batch, keys = jax.tree.map(microbatch, (feed.batch, feed.keys))
        keys = None if keys is None else jax.random.wrap_key_data(keys)
        # The other weights stay mere shapes, so a use of one would fail.
        given = loss.abstract.shapes.weights | dict(zip(link.names, weights, strict=True))
        if (link.part, purpose) == ("head", "teach"):
            return Result(jax.tree.map(jnp.copy, x), jnp.float32(0), {}, [])
        part = Part(link.part == "embed", link.layers, link.part == "head", x, feed.first_layer)
        y, aux, _ = loss.forward(given, batch, keys, part)
        sums = {}
        if link.part != "head":
            _check_passable(y)
        elif purpose == "score":
            y = loss.score(y, batch)
        else:
            extras = {**batch.extras, **feed.scores}
            if teacher := loss.teacher:
                hidden, head = extras[TEACHER]
                own, last = (
                    teacher.abstract.shapes.weights | head,
                    Part(False, range(0), True, hidden),
                )
                extras[TEACHER] = teacher.forward(own, unrouted(batch), None, last).outputs
            y, sums = None, loss.sums(y, batch._replace(extras=extras))
        if feed.counts is None:  # Only training divides the sums.
            return Result(y, jnp.float32(0), sums, [])
        terms = named_terms(sums, aux, feed.counts)
        return Result(y, loss.total(terms, aux), terms, aux)

    return run


def _check_passable(hidden: PyTree) -> None:
    def is_floats(x: object) -> bool:
        return isinstance(x, jax.Array) and x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.floating)

    if {*map(is_floats, jax.tree.leaves(hidden))} != {True}:
        raise UserError(
            f"only arrays of floats go from stage to stage, and the blocks got {describe(hidden)}"
        )
