import errno
import json
import time

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

from jaxtrain import RunError, UserError
from jaxtrain.checkpoint.manager import CheckpointConfig, Checkpoints, Progress
from jaxtrain.checkpoint.reading import read_state


def save(folder, *steps, keep=1, value=None):
    checkpoints = Checkpoints(folder, folder.with_suffix(".constants"), CheckpointConfig(keep=keep))
    for step in steps:
        checkpoints.save(
            Progress(step, 2**40 + step, 5), {"w": jnp.full(4, value or step * 1.0)}, {}
        )
    checkpoints.close()


def newest(folder):
    checkpoints = Checkpoints(folder, folder.with_suffix(".constants"), CheckpointConfig())
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    shapes = {"w": jax.ShapeDtypeStruct((4,), jnp.float32, sharding=sharding)}
    progress = checkpoints.newest()
    return progress, float(checkpoints.restore(progress.step, shapes, {})[0]["w"][0])


@pytest.mark.parametrize(("keep", "left"), [(2, ["2", "3"]), (None, ["1", "2", "3"])])
def test_the_newest_are_kept(tmp_path, keep, left):
    save(tmp_path, 1, 2, 3, keep=keep)
    assert sorted(path.name for path in tmp_path.iterdir()) == left
    assert newest(tmp_path) == (Progress(3, 2**40 + 3, 5), 3)


def test_a_full_disk_costs_neither_the_only_checkpoint_nor_later_ones(tmp_path, monkeypatch):
    def disk_is_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, 2)
    with monkeypatch.context() as patch:
        patch.setattr(ocp.StandardCheckpointHandler, "finalize", disk_is_full)
        with pytest.raises(RunError, match=r"cannot save a checkpoint.*No space left"):
            save(tmp_path, 4)
    assert newest(tmp_path)[1] == 2
    save(tmp_path, 4)
    assert newest(tmp_path)[1] == 4


@pytest.mark.timeout(60)
def test_a_failed_save_is_noticed_before_the_next_one(tmp_path, monkeypatch):
    def poll():
        while True:
            checkpoints.raise_failure()
            time.sleep(0.01)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", lambda *_: 1 / 0)
    checkpoints = Checkpoints(tmp_path, tmp_path / "constants", CheckpointConfig())
    checkpoints.save(Progress(1), {"w": jnp.ones(4)}, {})
    with pytest.raises(RunError, match="cannot save a checkpoint"):
        poll()


def test_a_state_that_is_not_finite_is_never_saved(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(RunError, match="step 2 is not finite"):
        save(tmp_path, 2, value=jnp.inf)
    assert newest(tmp_path)[1] == 1


def test_a_newer_format_and_a_damaged_checkpoint_are_named(tmp_path):
    save(tmp_path, 1)
    facts = tmp_path / "1/progress/metadata"
    facts.write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="upgrade jaxtrain"):
        newest(tmp_path)
    facts.write_text("")
    with pytest.raises(RunError, match=r"cannot restore .*/1; if that checkpoint is damaged"):
        newest(tmp_path)


@pytest.mark.parametrize(("name", "shape"), [("other", (4,)), ("w", (3,))])
def test_a_weight_that_is_absent_or_of_another_shape_is_an_error(tmp_path, name, shape):
    save(tmp_path, 1)
    with pytest.raises(RunError, match="cannot restore"):
        read_state(tmp_path / "1", tmp_path, ({name: jax.ShapeDtypeStruct(shape, "float32")}, {}))
