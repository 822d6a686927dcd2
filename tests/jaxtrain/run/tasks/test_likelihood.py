"""The scorer, against each request's own logits in float64."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxtrain
from jaxtrain.core.batch import TextBatch
from jaxtrain.run.tasks.likelihood import Scorer
from tests.support import tiny

MESHES = {
    "one": (1, []),
    "sharded": (8, ["mesh={fsdp: 2, tensor: 2, context: 2}"]),
    "pipeline": (4, ["mesh={pipeline: 2, data: 2}", "train.microbatches=2"]),
    "islands": (4, ["islands.name=diloco", "train.scan=true", "train.remat=full"]),
}


def alone(step, state, pairs):
    tokens = np.array([[*a, *b[:-1], *[0] * (33 - len(a) - len(b))] for a, b in pairs], np.int32)
    positions = np.tile(np.arange(32, dtype=np.int32), (len(pairs), 1))
    batch = TextBatch(tokens, tokens, positions, 0 * tokens, np.ones(tokens.shape, np.float32))
    logits = jax.jit(lambda state: step.model(state)(batch))(state)
    table = log_softmax(np.asarray(logits, np.float64), axis=2)
    return [table[row, len(a) - 1 :][: len(b)] for row, (a, b) in enumerate(pairs)]


@pytest.mark.sweep("one", "pipeline", "islands")
@pytest.mark.parametrize("mesh", MESHES)
def test_packed_and_shared_requests_score_as_each_does_alone(mesh):
    rng, (devices, settings) = np.random.default_rng(0), MESHES[mesh]
    sizes = [(1, 1), (1, 16), (12, 5), *rng.integers(1, 7, (9, 2)), *[(20, 9)] * (mesh == "one")]
    pairs = [
        (rng.integers(37, size=a).tolist(), rng.integers(37, size=b).tolist()) for a, b in sizes
    ]
    pairs += [(pairs[4][0], [token]) for token in range(37)]  # More targets than positions
    step, plain = tiny.step(*settings, devices=devices), tiny.step()
    state, engine = step.init(), step.engine
    scorer = Scorer(engine.mesh, engine.loss.execution, 16)
    dispatch, inputs = scorer._dispatch, []
    scorer._dispatch = lambda *given: inputs.extend(given[1]) or dispatch(*given)

    log_p, is_greedy = zip(*scorer(step.model(state), pairs), strict=True)

    weights = jaxtrain.TrainState(0, jax.device_get(state.params), (), {}, {}, {})
    tables = [*zip(alone(plain, weights, pairs), (b for _, b in pairs), strict=True)]
    np.testing.assert_allclose(log_p, [t[range(len(b)), b].sum() for t, b in tables], atol=1e-4)
    assert [*is_greedy] == [t.argmax(axis=1).tolist() == b for t, b in tables]
    assert sum(is_greedy[-37:]) == 1
    assert sum(map(len, inputs)) <= len(sizes) + 1 and max(map(len, inputs)) > 1
    with pytest.raises(jaxtrain.UserError, match="a token that the model lacks"):
        scorer(step.model(state), [*pairs, ([1], [37])])
