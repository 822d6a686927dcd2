"""The learning rate at each step, as a share of its peak."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxtrain.section import Fraction, Natural, Section


class BaseScheduleConfig(Section):
    name: str
    warmup_steps: Natural = 0
    """The rate rises linearly, and reaches its peak on this step."""

    def factor(self, step: jax.Array, steps: int) -> jax.Array:
        """For `step`, from 1, of a run of `steps`. The first step is never at rate 0."""
        warmup = max(self.warmup_steps, 1)
        return jnp.where(step <= warmup, step / warmup, self._after_warmup(step, warmup, steps))

    def _after_warmup(self, step: jax.Array, warmup: int, steps: int) -> jax.Array | float:
        return 1.0


class ConstantConfig(BaseScheduleConfig):
    name: Literal["constant"] = "constant"


class CosineConfig(BaseScheduleConfig):
    name: Literal["cosine"] = "cosine"
    final_ratio: Fraction = 0.1
    """The last step's rate, as a share of the peak."""

    def _after_warmup(self, step: jax.Array, warmup: int, steps: int) -> jax.Array:
        left = (1 + jnp.cos(jnp.pi * _progress(step, warmup, steps))) / 2
        return self.final_ratio + (1 - self.final_ratio) * left


class WsdConfig(BaseScheduleConfig):
    """Warmup, a stable rate, then a linear decay (Hu et al., 2024)."""

    name: Literal["wsd"] = "wsd"
    decay_fraction: Fraction = 0.2
    """The share of all steps, at the end, over which the rate falls linearly."""
    final_ratio: Fraction = 0.0
    """The last step's rate, as a share of the peak."""

    def _after_warmup(self, step: jax.Array, warmup: int, steps: int) -> jax.Array:
        last_stable = max(warmup, steps - round(self.decay_fraction * steps))
        return self.final_ratio + (1 - self.final_ratio) * (1 - _progress(step, last_stable, steps))


def _progress(step: jax.Array, start: int, end: int) -> jax.Array:
    return jnp.clip((step - start) / max(end - start, 1), 0.0, 1.0)
