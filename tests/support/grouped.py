"""Grouped matmuls in float64 NumPy, and a check of all three products against them."""

from itertools import pairwise

import jax.numpy as jnp
import numpy as np


def operands(m, k, n, sizes, dtype="float32"):
    """x, w and a cotangent. The rows past the last group hold NaN."""
    normal = np.random.default_rng(0).standard_normal
    x, w, y = normal((m, k)), normal((len(sizes), k, n)), normal((m, n))
    x[sum(sizes) :] = y[sum(sizes) :] = np.nan
    return tuple(a.astype(jnp.dtype(dtype)) for a in (x, w, y))


def bounds_of(sizes):
    return np.cumsum([0, *sizes], dtype=np.int32)


def exact(x, w, y, sizes):
    """`x @ w`, `y @ w.T` and `x.T @ y`, group by group."""
    x, w, y = (np.asarray(a, np.float64) for a in (x, w, y))
    out, dx, dw = np.zeros_like(y), np.zeros_like(x), np.zeros_like(w)
    for group, ends in enumerate(pairwise(bounds_of(sizes))):
        rows = slice(*ends)
        out[rows], dx[rows] = x[rows] @ w[group], y[rows] @ w[group].T
        dw[group] = x[rows].T @ y[rows]
    return out, dx, dw


def assert_exact(found, x, w, y, sizes):
    """Allows for float32 sums, and one rounding to the result's dtype. A sum of nothing is 0."""
    magnitudes = exact(abs(x), abs(w), abs(y), sizes)
    cases = zip(("out", "dx", "dw"), found, exact(x, w, y, sizes), magnitudes, strict=True)
    for name, result, expected, magnitude in cases:
        assert result.shape == expected.shape, name
        info, result = jnp.finfo(result.dtype), np.asarray(result, np.float64)
        np.testing.assert_array_equal(np.isnan(result), np.isnan(expected), name)
        rounding = float(info.eps) / 2 * (abs(expected) + float(info.tiny))
        assert not (abs(result - expected) > rounding + 1e-6 * magnitude).any(), name
        assert not result[magnitude == 0].any(), name
