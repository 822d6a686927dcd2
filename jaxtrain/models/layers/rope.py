"""Rotary position embeddings (Su et al., 2021), and their scalings for a long context."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, model_validator

from jaxtrain.core.batch import TextBatch, offsets_in_segments
from jaxtrain.core.section import Count, NonNegative, Positive, Section, Several

DOCUMENT_LENGTHS = "document_lengths"

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "linear": (),
    "llama3": (_ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": (_ORIGINAL,),
    "longrope": (_ORIGINAL, "short_factor", "long_factor"),
}
_OPTIONAL = {
    "yarn": ("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
    "longrope": ("attention_factor",),
}


class RopeScaling(Section):
    """RoPE scaling: linear, Llama 3's, YaRN or LongRoPE. The keys are transformers'."""

    rope_type: Literal["linear", "llama3", "yarn", "longrope"]
    factor: Annotated[float, Field(ge=1)]
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool | None = None
    attention_factor: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    short_factor: Several[Positive] | None = None
    long_factor: Several[Positive] | None = None

    @model_validator(mode="after")
    def _keys_suit_the_type(self) -> Self:
        given, required = self.model_dump(exclude_none=True), _REQUIRED[self.rope_type]
        known = ("rope_type", "factor", *required, *_OPTIONAL.get(self.rope_type, ()))
        if stray := [key for key in given if key not in known]:
            raise ValueError(f"has {stray[0]}, which does not apply to {self.rope_type}")
        if missing := [key for key in required if key not in given]:
            raise ValueError(f"needs {missing[0]} for {self.rope_type}")
        if given.get("low_freq_factor", 0) > given.get("high_freq_factor", math.inf):
            raise ValueError("needs a high_freq_factor of at least its low_freq_factor")
        return self

    def scaled(self, frequencies: np.ndarray, theta: float, is_long: bool) -> np.ndarray:
        if self.rope_type == "longrope":  # Ding et al., 2024.
            return frequencies / np.array(self.long_factor if is_long else self.short_factor)
        return frequencies * (1 + self._interpolation(frequencies, theta) * (1 / self.factor - 1))

    def _interpolation(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """How far each frequency is interpolated towards `frequency / factor`, from 0 to 1."""
        if (length := self.original_max_position_embeddings) is None:
            return np.ones_like(frequencies)
        if self.low_freq_factor and self.high_freq_factor:
            turns = length * frequencies / (2 * math.pi)
            return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])

        # YaRN (Peng et al., 2023) ramps between the pairs that rotate `beta` times in that length.
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(length / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate is not False:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / ((last - first) or 1e-3), 0, 1)

    @property
    def gain(self) -> float:
        """The attention factor of YaRN or LongRoPE, by which queries and keys are multiplied."""
        if self.attention_factor:
            return self.attention_factor
        if self.rope_type == "longrope" and (length := self.original_max_position_embeddings):
            return math.sqrt(1 + math.log(self.factor, max(length, 2)))
        if self.rope_type != "yarn":
            return 1.0
        weights = (self.mscale, self.mscale_all_dim) if self.mscale and self.mscale_all_dim else ()
        above, below = (1 + 0.1 * w * math.log(self.factor) for w in weights or (1, 0))
        return above / below


class QueryGain(NamedTuple):
    """Attention's temperature by position: `1 + weight × log(1 + (position + shift) // period)`.

    It multiplies the queries, so that attention stays sharp in a long context.
    """

    weight: float
    period: int
    shift: int = 0

    def at(self, positions: jax.Array) -> jax.Array:
        periods = (positions + self.shift) // self.period
        return 1 + self.weight * jnp.log1p(periods.astype(jnp.float32))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    """RoPE's cosines and sines, `[tokens, 1, dim / 2]`. They are computed in float32."""

    cos: jax.Array
    sin: jax.Array
    query_gain: jax.Array | None
    """`[tokens, 1, 1]`."""
    is_interleaved: bool = field(metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates the first `dim` features of `[tokens, heads, head_dim]`."""
        half = self.cos.shape[-1]
        a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
        if self.is_interleaved:  # Queries and keys stay reordered alike, which no score shows.
            pairs = x[..., : 2 * half].astype(jnp.float32).reshape(*a.shape, 2)
            a, b = pairs[..., 0], pairs[..., 1]
        parts = (a * self.cos - b * self.sin, b * self.cos + a * self.sin, rest)
        return jnp.concatenate([part.astype(x.dtype) for part in parts if part.size], axis=-1)

    def queries(self, q: jax.Array) -> jax.Array:
        """Rotates queries, and gives them their gain."""
        if self.query_gain is None:
            return self(q)
        return (self(q.astype(jnp.float32)) * self.query_gain).astype(q.dtype)


class Sections(NamedTuple):
    """Multi-axis RoPE (M-RoPE; Wang et al., 2024): the pairs that time, row and column turn."""

    counts: tuple[int, ...]
    alternate: bool
    """Whether the axes take turns, as in Qwen3-VL, or have a run of pairs each."""

    def axes(self, pairs: int) -> np.ndarray:
        """Each pair's axis. In turns, time has all the pairs that the others leave."""
        if not self.alternate:
            return np.repeat(np.arange(3), self.counts)
        turn, axis = np.divmod(np.arange(pairs), 3)
        return np.where(turn < np.take(self.counts, axis), axis, 0)

    def check(self, pairs: int) -> None:
        if len(self.counts) != 3 or not (self.alternate or sum(self.counts) == pairs):
            raise ValueError(
                f"model.mrope_section is {list(self.counts)}; give three numbers, for time, height "
                f"and width, that add up to RoPE's {pairs} pairs"
            )


class Rope(NamedTuple):
    """How a layer's queries and keys depend on their positions."""

    dim: int
    """The features of a head that are paired. Any after them are left as they are."""
    theta: float
    scaling: RopeScaling | None = None
    is_interleaved: bool = False
    """Whether feature 2i is paired with 2i + 1, in place of i with i + dim / 2."""
    turning: int | None = None
    """How many of the pairs turn, fastest first ("proportional" RoPE). By default all."""
    query_gain: QueryGain | None = None
    sections: Sections | None = None

    @property
    def switch(self) -> int | None:
        """The length above which a sequence has other frequencies in all its tokens (LongRoPE)."""
        scaling = self.scaling
        return scaling.original_max_position_embeddings if scaling and scaling.long_factor else None

    def check(self, head_dim: int) -> None:
        """For a config's validator: refuses sizes that do not fit."""
        if self.dim % 2 or not self.dim:
            raise ValueError(
                f"RoPE turns pairs of features, and would get {self.dim} of "
                f"model.head_dim={head_dim}; make that number even"
            )
        if self.sections:
            self.sections.check(self.dim // 2)
        for key in ("short_factor", "long_factor"):
            factors = getattr(self.scaling, key, None)
            if factors is not None and 2 * len(factors) != self.dim:
                raise ValueError(
                    f"model.rope_scaling.{key} has {len(factors)} numbers; give one for each of "
                    f"RoPE's {self.dim // 2} pairs"
                )

    def at(
        self,
        positions: jax.Array,
        lengths: jax.Array | None = None,
        by_axis: jax.Array | None = None,
    ) -> Rotation:
        """The rotation of some tokens. LongRoPE needs the length of each one's document too.

        With `sections`, `by_axis` may give each token three positions, `[tokens, 3]`.
        """
        frequencies = jnp.asarray(self._frequencies(is_long=False))
        if self.switch:
            assert lengths is not None
            is_long = lengths[..., None, None] > self.switch
            frequencies = jnp.where(is_long, self._frequencies(is_long=True), frequencies)
        positions, gain = positions[..., None, None], self.scaling.gain if self.scaling else 1.0
        by_pair = positions
        if self.sections and by_axis is not None:
            axes = self.sections.axes(self.dim // 2)
            time, row, column = jnp.unstack(by_axis[..., None, None, :], axis=-1)
            by_pair = jnp.where(axes == 0, time, jnp.where(axes == 1, row, column))
        angles = by_pair.astype(jnp.float32) * frequencies
        query_gain = self.query_gain.at(positions) if self.query_gain else None
        cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
        return Rotation(cos, sin, query_gain, self.is_interleaved)

    def _frequencies(self, is_long: bool) -> np.ndarray:
        frequencies = self.theta ** -(np.arange(0, self.dim, 2) / self.dim)
        if self.scaling:
            frequencies = self.scaling.scaled(frequencies, self.theta, is_long)
        if self.turning is not None:
            frequencies[self.turning :] = 0
        return frequencies.astype(np.float32)


def document_lengths(batch: TextBatch) -> jax.Array:
    """int32 `[batch, seq_len]`: one more than the last position in each token's document.

    A batch that holds only parts of documents, as in generation, has them among its extras.
    """
    if DOCUMENT_LENGTHS in batch.extras:
        return batch.extras[DOCUMENT_LENGTHS]
    return batch.positions + offsets_in_segments(batch.segments[:, ::-1])[:, ::-1] + 1
