"""Reads checkpoints, or parts of them. It changes nothing, so the run may still be going."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxtrain.errors import RunError, UserError

FORMAT = 1

_TO_USE_ANOTHER = "if that checkpoint is damaged, move it away to use the one before"


def read_progress(checkpoint: Path) -> dict[str, int]:
    with _explaining(checkpoint, _TO_USE_ANOTHER):
        facts = json.loads((checkpoint / "progress/metadata").read_bytes())
        is_newer = facts["format"] > FORMAT
    if is_newer:
        raise UserError(
            f"{checkpoint} has format {facts['format']}, and this jaxtrain reads up to {FORMAT}; "
            "upgrade jaxtrain"
        )
    return dict(facts)


def read_state(checkpoint: Path, constants: Path, shapes: tuple[Any, Any]) -> tuple[Any, Any]:
    """What changes from step to step, and what never does."""
    changing = _read_tree(checkpoint / "state", shapes[0], _TO_USE_ANOTHER)
    return changing, _read_tree(constants, shapes[1], "every checkpoint needs it, so put it back")


def _read_tree(path: Path, shapes: Any, advice: str) -> Any:
    """The leaves that `shapes` has, sharded as it is; a leaf with no sharding stays on the host."""
    if not jax.tree.leaves(shapes):
        return shapes

    def how(leaf: jax.ShapeDtypeStruct) -> ocp.RestoreArgs:
        if leaf.sharding is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, strict=True)

    request = ocp.args.PyTreeRestore(shapes, jax.tree.map(how, shapes), partial_restore=True)
    with _explaining(path, advice), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
        tree = reader.restore(path.resolve(), args=request)
        # A partial restore answers a leaf that it lacks with the request itself.
        for (key, leaf), like in zip(
            jax.tree.leaves_with_path(tree), jax.tree.leaves(shapes), strict=True
        ):
            if not isinstance(leaf, jax.Array | np.ndarray) or leaf.shape != like.shape:
                raise ValueError(f"it has no {jax.tree_util.keystr(key)} of shape {like.shape}")
        return tree


@contextmanager
def _explaining(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise RunError(f"cannot restore {path}; {advice}. The cause: {error!s:.1000}") from error
