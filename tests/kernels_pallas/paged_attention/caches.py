"""Paged caches that are built from whole sequences in NumPy, and their attention in float64."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from kernels_pallas.paged_attention import POOL_AXES

_AXES = ("pages", "heads", "tokens", "dim")


@dataclass
class Case:
    """Rows of `(first, count)`. All that no query sees is NaN, or a page that is out of range."""

    rows: list[tuple[int, int]]
    q_len: int = 1
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 12
    value_dim: int = 8
    page_size: int = 4
    width: int = 64
    window: int | None = None
    devices: int = 1
    dtype: str = "float32"
    is_chunked: bool = False
    soft_cap: float | None = None
    sinks: np.ndarray | None = None
    horizons: np.ndarray | None = None

    def __post_init__(self):
        random = np.random.default_rng(0)

        def normal(*shape):
            return random.normal(size=shape).astype(jnp.dtype(self.dtype))

        self.first, self.count = np.array(self.rows, np.int32).T
        self._ends = 0 * self.first if self.horizons is None else self.horizons
        longest = (len(self.rows), max(*self.first + self.q_len, *self._ends), self.kv_heads)
        self.k, self.v = normal(*longest, self.head_dim), normal(*longest, self.value_dim)
        self.q = normal(len(self.rows), self.q_len, self.heads, self.head_dim)
        self.q[np.arange(self.q_len) >= self.count[:, None]] = np.nan
        self.table = random.choice([-7, 10**6], (len(self.rows), self.width)).astype(np.int32)
        entries = sorted({(row, self._entry(p)) for row, p in self._visible(self.count)})
        self.pages = len(entries) + 2
        for entry, page in zip(entries, random.permutation(len(entries)), strict=True):
            self.table[entry] = page + 1

    def pools(self, with_queries=True):
        """All devices' keys and values: a page's tokens are those of a whole span."""
        span = self.page_size * self.devices
        pools = [
            np.full((self.pages, self.kv_heads, span, x.shape[-1]), np.nan, x.dtype)
            for x in (self.k, self.v)
        ]
        for row, p in self._visible(self.count * with_queries):
            for pool, x in zip(pools, (self.k, self.v), strict=True):
                pool[self.table[row, self._entry(p)], :, p % span] = x[row, p]
        orders = ([_AXES.index(name) for name in axes] for axes in POOL_AXES)
        return [pool.transpose(order) for pool, order in zip(pools, orders, strict=True)]

    def arguments(self):
        return self.q, *self.pools(), self.table, self.first, self.count

    def options(self):
        names = ("window", "is_chunked", "soft_cap", "sinks", "horizons")
        return {name: getattr(self, name) for name in names}

    def new_tokens(self):
        """The queries' own keys and values."""
        at = np.arange(len(self.rows))[:, None], self.first[:, None] + np.arange(self.q_len)
        return self.k[at], self.v[at]

    def expected(self, scale=None):
        out = np.zeros((*self.q.shape[:3], self.value_dim))
        for row, (first, count) in enumerate(self.rows):
            for i in range(count):
                start, end = self._oldest(first + i), max(first + i + 1, self._ends[row])
                seen = slice(start, min(end, start + self.window) if self.is_chunked else end)
                k, v = (x[row, seen].astype(float) for x in (self.k, self.v))
                k, v = (x.repeat(self.heads // self.kv_heads, 1) for x in (k, v))
                scores = np.einsum("hd,thd->ht", self.q[row, i].astype(float), k)
                scores *= scale or k.shape[2] ** -0.5
                weights = np.exp(cap * np.tanh(scores / cap) if (cap := self.soft_cap) else scores)
                total = weights.sum(1) + (
                    0 if self.sinks is None else np.exp(np.float64(self.sinks))
                )
                out[row, i] = np.einsum("ht,thd->hd", weights / total[:, None], v)
        return out

    def _oldest(self, position):
        if self.is_chunked:
            return position // self.window * self.window
        return max(position + 1 - self.window, 0) if self.window else 0

    def _entry(self, position):
        return position // (self.page_size * self.devices) % self.width

    def _visible(self, counts):
        for row in np.flatnonzero(self.count):
            first = self.first[row]
            end = max(first + counts[row], self._ends[row])
            yield from ((row, p) for p in range(self._oldest(first), end))
