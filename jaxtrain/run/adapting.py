"""Restores a checkpoint into a state with another count of islands, or a new weight average."""

import logging
from collections.abc import Callable, Collection

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxtrain.checkpoint.reading import Checkpoint
from jaxtrain.checkpoint.shards import named
from jaxtrain.config import Config
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.optim.averaging import BaseAveragingConfig
from jaxtrain.parallel.sub_meshes import placed, shaped_as

log = logging.getLogger(__name__)

Read = Callable[[dict[str, PyTree]], dict[str, PyTree]]


def check_average(config: Config, before: BaseAveragingConfig | None, step: int) -> None:
    """Refuses new `averaging` settings that do not start a new average after `step`."""
    if config.averaging and config.averaging != before and config.averaging.start <= step:
        other = "leave the averaging section as it was" if before else "averaging=null"
        raise UserError(
            f"the checkpoint of step {step} has no average with these settings; set "
            f"averaging.start={step + 1} or later, or {other}"
        )


def check_no_lost_weight(checkpoint: Checkpoint, params: Collection[str], advice: str) -> None:
    """Refuses a model that lacks one of the checkpoint's trained weights."""
    stored = {
        name.removeprefix("params/") for name in checkpoint.grids if name.startswith("params/")
    }
    if lost := sorted(stored.difference(params)):
        raise UserError(
            f"the checkpoint of step {checkpoint.label.progress.step} has the weight {lost[0]}, "
            f"and the model has not; {advice}"
        )


def stored_islands(checkpoint: Checkpoint) -> int:
    own = (cut for name, cut in checkpoint.grids.items() if name.startswith("islands/each/"))
    return next((cut.shape[0] for cut in own), 0)


def read_adapted(
    checkpoint: Checkpoint, read: Read, shapes: dict[str, PyTree]
) -> dict[str, PyTree]:
    """Reads the state's changing fields, as `shapes` has them. A new island copies the last."""
    shapes, found = dict(shapes), {}
    if shapes["average"] and not named({"average": shapes["average"]}).keys() <= {
        *checkpoint.grids
    }:
        found["average"] = read({"params": shapes.pop("average")})["params"]
    if shapes["islands"]:
        each, before = shapes["islands"]["each"], stored_islands(checkpoint)
        if (count := jax.tree.leaves(each)[0].shape[0]) != before:
            log.info("The run goes on with %d island(s), and no longer %d", count, before)
            rest = {key: value for key, value in shapes.pop("islands").items() if key != "each"}
            own = {name: _resized(read, name, like, before) for name, like in named(each).items()}
            found["islands"] = read({"islands": rest})["islands"]
            found["islands"]["each"] = shaped_as(each, own.values())
    return read(shapes) | found


def _resized(read: Read, name: str, like: Shape, before: int) -> jax.Array:
    """Reads one leaf for the new islands. Meanwhile a device holds its shard of every old copy."""
    spec, islands = PartitionSpec(None, *like.sharding.spec[1:]), np.arange(like.shape[0])
    old = placed(Shape((before, *like.shape[1:]), like.dtype), like.sharding.mesh, spec)
    (stored,) = read({f"islands/each/{name}": old}).values()
    take = jax.jit(lambda x: x[np.minimum(islands, before - 1)], out_shardings=like.sharding)
    return take(stored).block_until_ready()
