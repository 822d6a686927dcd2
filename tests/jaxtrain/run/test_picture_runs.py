"""Whole runs on records with pictures."""

import jax
import numpy as np
import pytest

from jaxtrain.core.errors import UserError
from tests.support import tiny, vlm


def test_a_joined_tower_trains_in_one_program_and_resumes_to_the_same_bits(tmp_path, caplog):
    chats = vlm.write_chats(tmp_path, (0, 1, 3, 1, 2, 0, 1, 1) * 2)
    held_out = vlm.write_chats(tmp_path / "held", (2, 0))
    shared = [vlm.section(layers=1, deepstack_layers=[]), "model.layers=1", "model.vocab_size=null"]
    shared += [f"data.train={chats}", f"data.eval={held_out}", "data.seq_len=96", "mesh.data=1"]
    shared += ["train.objective=sft", "train.steps=4", "checkpoint.every=2", "log.every=1"]

    def train(name, *more, hooks=()):
        return tiny.train([*shared, f"run.dir={tmp_path / name}", *more], *hooks)

    whole = train("whole")
    with pytest.raises(KeyboardInterrupt):
        train("broken", hooks=[tiny.Crash(3)])
    for change, error in [
        ("data.patches=256", "data.patches=128, and this one has data.patches=256"),
        ("model.vision.max_pixels=256", "on other tokens or examples"),
    ]:
        with pytest.raises(UserError, match=error):
            train("broken", change)
    resumed = train("broken")
    jax.tree.map(np.testing.assert_array_equal, resumed.weights, whole.weights)
    for key in ("loss", "eval_loss"):
        assert tiny.metric(tmp_path / "broken", key) == tiny.metric(tmp_path / "whole", key) != []

    vlm.picture(99, vlm.SIZES[1]).save(tmp_path / "1.png")
    with pytest.raises(UserError, match="on other tokens or examples"):
        train("broken", "train.steps=5")
