"""Runs whose trained weights move at random, so that no training step is compiled."""

import jax
import numpy as np

import jaxtrain
from tests.support import tiny


def train(settings):
    """Saves a run as `tiny.train` does. Returns its first state and its last, on the host."""
    rng, metrics = np.random.default_rng(0), {"loss": 1.0, "grad_norm": 1.0, "lr": 0.0}

    def move(state, batch):
        params = jax.tree.map(
            lambda x: x + rng.normal(0, 0.05, x.shape), jax.device_get(state.params)
        )
        new = {"step": np.asarray(int(state.step) + 1), "params": params}
        new = tiny.placed(new, {field: getattr(step.shapes, field) for field in new})
        return state._replace(**new), metrics | {"tokens": 1, "skipped": False}

    with jaxtrain.open_run(tiny.config(*settings, "data.eval_fraction=0")) as run:
        step = jaxtrain.build_step(run.config, run.mesh)
        first = run.state(step)
        last = jaxtrain.fit(move, first, run.progress, run.batches(step), run.hooks(step))
    return jax.device_get((first, last))
