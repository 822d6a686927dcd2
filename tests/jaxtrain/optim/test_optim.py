import numpy as np
import optax
import pytest

from jaxtrain.optim.optimizers import AdamWConfig
from jaxtrain.optim.schedules import ConstantConfig, CosineConfig, WsdConfig


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (ConstantConfig(), [1, 1, 1, 1, 1, 1]),
        (ConstantConfig(warmup_steps=4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (CosineConfig(warmup_steps=3, final_ratio=0.2), [1 / 3, 2 / 3, 1, 0.8, 0.4, 0.2]),
        (CosineConfig(warmup_steps=10), [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
        (
            WsdConfig(warmup_steps=2, decay_fraction=0.5, final_ratio=0.1),
            [0.5, 1, 1, 0.7, 0.4, 0.1],
        ),
        (WsdConfig(decay_fraction=0), [1, 1, 1, 1, 1, 1]),
    ],
)
def test_schedules_over_six_steps(schedule, expected):
    np.testing.assert_allclose(schedule.factor(np.arange(1, 7), 6), expected, atol=1e-6)


def test_adamw_follows_its_formula():
    optimizer = AdamWConfig(lr=0.1, b1=0.8, b2=0.7, eps=0.01, weight_decay=0.3).build()
    rng = np.random.default_rng(0)
    weights = expected = rng.standard_normal((3, 2), np.float32)
    state, mean, square = optimizer.init(weights), 0, 0
    for t in range(1, 5):
        grad = rng.standard_normal((3, 2), np.float32)
        updates, state = optimizer.update(grad, state, weights)
        weights = optax.apply_updates(weights, updates)
        mean, square = 0.8 * mean + 0.2 * grad, 0.7 * square + 0.3 * grad**2
        direction = mean / (1 - 0.8**t) / (np.sqrt(square / (1 - 0.7**t)) + 0.01)
        expected = expected - 0.1 * (direction + 0.3 * expected)
    np.testing.assert_allclose(weights, expected, atol=1e-6)
