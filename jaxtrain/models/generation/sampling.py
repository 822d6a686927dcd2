"""From logits to the next token. Each row of a batch has its own settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.types import PyTree
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import NOT_FINITE, Reply

_SETTINGS = {"temperature": 0, "top_k": 0, "top_p": 0, "min_p": 0, "repetition_penalty": 1}
"""The settings that are arrays, each with the value at which it does nothing."""
_BLOCK = 128
"""The tokens in each block of the vocabulary, of which a rollout's draw first picks one."""


def settings_in_use(samplings: Sequence[Sampling]) -> tuple[str, ...]:
    """The settings that any request uses. The others are left out of the compiled program."""
    return tuple(
        name
        for name, off in _SETTINGS.items()
        if any((getattr(sampling, name) or 0) != off for sampling in samplings)
    )


class Sampler(NamedTuple):
    """The rows' random keys and settings."""

    keys: PyTree
    """uint32 `[rows, 2]`."""
    settings: dict[str, PyTree]
    """float32 `[rows, 1]` for each that is in use."""
    seen: PyTree
    """Under a repetition penalty, the tokens that a row has, as bits: `[rows, vocab / 8]`."""

    @classmethod
    def of(
        cls, replies: Mapping[int, Reply], rows: int, in_use: Sequence[str], vocab_size: int
    ) -> Self:
        """The sampler of a batch, given the reply in each row that is not idle."""

        def by_row(value: Callable[[Reply], object], idle: np.ndarray) -> np.ndarray:
            values = np.tile(idle, (rows, 1))
            for row, reply in replies.items():
                values[row] = value(reply)
            return values

        def setting(name: str) -> np.ndarray:
            off = np.array([_SETTINGS[name]], np.float32)
            return by_row(lambda reply: getattr(reply.request.sampling, name) or 0, off)

        def seen(reply: Reply) -> np.ndarray:
            is_seen = np.zeros(vocab_size, bool)
            is_seen[np.asarray(reply.tokens)] = True
            return np.packbits(is_seen)

        keys = by_row(lambda reply: reply.request.key, np.zeros(2, np.uint32))
        nothing = np.packbits(np.zeros(vocab_size, bool))
        bits = by_row(seen, nothing) if "repetition_penalty" in in_use else None
        return cls(keys, {name: setting(name) for name in in_use}, bits)

    def __call__(self, logits: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """The token after each row's position, and its log-probability under `logits`."""
        scores = self._penalised(logits)
        if (temperature := self.settings.get("temperature")) is not None:
            drawn = self._filtered(scores, temperature) + self._noise(positions, logits.shape[1])
            scores = jnp.where(temperature > 0, drawn, scores)
        # On a CPU, these two reductions take a fraction of the time of `argmax`.
        is_best = scores == scores.max(axis=1, keepdims=True)
        ids = jnp.arange(logits.shape[1], dtype=jnp.int32)
        tokens = jnp.where(is_best, ids, ids[-1]).min(axis=1)
        chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
        logprobs = chosen - jax.nn.logsumexp(logits, axis=1)
        return jnp.where(jnp.isfinite(logprobs), tokens, NOT_FINITE), logprobs

    def after(self, tokens: jax.Array) -> Self:
        """The sampler once each row has this token too."""
        if self.seen is None:
            return self
        is_its_byte = jnp.arange(self.seen.shape[1]) == tokens[:, None] // 8
        bit = jnp.where(is_its_byte, 128 >> tokens[:, None] % 8, 0).astype(jnp.uint8)
        return self._replace(seen=self.seen | bit)

    def _penalised(self, logits: jax.Array) -> jax.Array:
        if self.seen is None:
            return logits
        penalty = self.settings["repetition_penalty"]
        is_seen = jnp.unpackbits(self.seen, axis=1, count=logits.shape[1]) > 0
        return jnp.where(is_seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

    def _noise(self, positions: jax.Array, size: int) -> jax.Array:
        def gumbel(data: jax.Array, position: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(data, impl="threefry2x32")
            return jax.random.gumbel(jax.random.fold_in(key, position), (size,), jnp.float32)

        return jax.vmap(gumbel)(self.keys, positions)

    def _filtered(self, scores: jax.Array, temperature: jax.Array) -> jax.Array:
        """The tempered logits, with -inf for what a filter removes. Ties are kept together."""
        # With the largest at 0, no temperature is small enough to overflow.
        scores = (scores - scores.max(axis=1, keepdims=True)) / jnp.maximum(temperature, 1e-30)
        if (k := self.settings.get("top_k")) is not None:
            scores = _likeliest(scores, jnp.ones_like(scores), jnp.where(k > 0, k, jnp.inf))
        if (p := self.settings.get("top_p")) is not None:
            total = jnp.where((p > 0) & (p < 1), p, jnp.inf)
            scores = _likeliest(scores, jax.nn.softmax(scores), total)
        if (least := self.settings.get("min_p")) is not None:
            scores = jnp.where(scores >= jnp.log(least), scores, -jnp.inf)
        return scores


class RolloutSampler(Sampler):
    """Reports on the distribution that it draws from, after the temperature and any filter.

    It draws a block of the vocabulary by its probability, and then a token in that block, each by
    the Gumbel-max trick. That takes a hundredth of the noise, and unlike a search of the cumulative
    sum, it seldom changes a draw when another layout rounds the logits another way.
    """

    __slots__ = ()

    @classmethod
    def of(
        cls, replies: Mapping[int, Reply], rows: int, in_use: Sequence[str], vocab_size: int
    ) -> Self:
        """As `Sampler.of`. A greedy call shares the program of one that draws."""
        return super().of(replies, rows, [*in_use, "temperature"], vocab_size)

    def __call__(self, logits: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """The token after each row's position, its log-probability, and the entropy."""
        scores = self._filtered(self._penalised(logits), self.settings["temperature"])
        scores = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % _BLOCK)), constant_values=-jnp.inf)
        blocks = scores.reshape(len(scores), -1, _BLOCK)
        weights = jnp.exp(blocks)
        masses, noise = weights.sum(axis=2), self._noise(positions, _BLOCK + blocks.shape[1])
        block = jnp.argmax(jnp.log(masses) + noise[:, _BLOCK:], axis=1)
        inside = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
        place, total = jnp.argmax(inside + noise[:, :_BLOCK], axis=1), masses.sum(axis=1)
        logprobs = jnp.take_along_axis(inside, place[:, None], axis=1)[:, 0] - jnp.log(total)
        entropies = jnp.log(total) - jnp.sum(weights * blocks, (1, 2), where=weights > 0) / total
        tokens = jnp.where(jnp.isfinite(logprobs), block * _BLOCK + place, NOT_FINITE)
        return tokens, logprobs, entropies


def _likeliest(scores: jax.Array, weights: jax.Array, total: jax.Array) -> jax.Array:
    """Keeps the fewest of the highest `scores`, all at most 0, whose `weights` reach `total`.

    Non-negative floats are ordered as their bits are, so the threshold is found a bit at a time.
    That is far cheaper than sorting the vocabulary, which would also have to be gathered.
    """
    depths = jax.lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def refine(step: jax.Array, deepest: jax.Array) -> jax.Array:
        deeper = deepest | jnp.int32(2**30) >> step
        above = jnp.sum(weights, axis=1, keepdims=True, where=depths < deeper)
        return jnp.where(above < total, deeper, deepest)

    deepest = jax.lax.fori_loop(jnp.int32(0), 31, refine, jnp.zeros(total.shape, jnp.int32))
    return jnp.where(depths <= deepest, scores, -jnp.inf)
