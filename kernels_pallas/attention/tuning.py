"""Picks a back end by experiment: check each against the reference, and time those that agree."""

import dataclasses
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.attention.api import BACKENDS, eligible_backends, resolve_backend
from kernels_pallas.attention.call import Call
from kernels_pallas.attention.mask import PADDING, Mask
from kernels_pallas.trial import Trial, fingerprint

log = logging.getLogger(__name__)

# Relative norm of the error. float32 leaves room for TF32, a GPU's default for its matmuls.
TOLERANCE = {"bfloat16": 2e-2, "float16": 5e-3, "float32": 5e-3}
_LONGEST_CHECK = 2048
_CHECKED_CAP = 2.0
"""Low enough to bend the scores of random inputs, which a model's own cap is not."""

Inputs = tuple[jax.Array, jax.Array, jax.Array, Mask, jax.Array]
"""q, k, v, the mask and the output's cotangent."""


def candidates(calls: Sequence[Call]) -> list[str]:
    """The names that serve all the calls. "auto" is one if they prefer different back ends."""
    eligible = [eligible_backends(call) for call in calls]
    common = [name for name in eligible[0] if all(name in names for names in eligible)]
    return common if len({names[0] for names in eligible}) == 1 else ["auto", *common]


def choose_backend(call: Call | Sequence[Call], cache_dir: Path | None = None) -> str:
    """The fastest back end that agrees with the reference on this process's first device.

    Given several calls, as of layers with and without a window, it serves all of them. Where
    a back end serves only some, the choice may be "auto", by which each takes its first.
    Call it outside `jax.jit` and outside any mesh, and pass the name on as a static argument.
    A choice among several is kept in `cache_dir` until the device, the libraries or the kernels
    change. One that followed a failure is not kept, so that the warning comes every time.
    A back end that hangs or poisons the device ends the process, and is passed over from then on.
    """
    calls = [call] if isinstance(call, Call) else list(call)
    names = candidates(calls)
    if len(names) == 1:
        return names[0]
    entry = _entry(calls, cache_dir)
    if entry and entry.exists() and (name := entry.read_text(errors="replace")) in names:
        return name

    plans = {name: [(resolve_backend(name, each), each) for each in calls] for name in names}
    work, seconds = dict.fromkeys(chain(*plans.values())), dict[tuple[str, Call], float]()

    def excess(backend: str) -> object:
        own = [each for name, each in work if name == backend]
        if found := _excess(own, backend):
            return found
        seconds.update({(backend, each): median_seconds(backend, each) for each in own})
        return None

    for backend in dict.fromkeys(name for name, _ in work):
        Trial("attention", backend, cache_dir).passes(excess)
    sound = [name for name in names if seconds.keys() >= {*plans[name]}]
    if not sound:
        raise RuntimeError(f"no attention back end agrees with the reference for {call}")

    totals = {name: sum(seconds[each] for each in plans[name]) for name in sound}
    timings = ", ".join(f"{name} {1e3 * s:.2f} ms" for name, s in totals.items())
    log.info("Attention, forward and backward: %s", timings)
    fastest = min(totals, key=totals.__getitem__)
    if entry and sound == names:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=entry.parent, delete=False) as file:
            file.write(fastest)
        Path(file.name).replace(entry)
    return fastest


def still_serves(name: str, calls: Sequence[Call], cache_dir: Path | None = None) -> bool:
    """Whether an earlier choice passes its trial here, where its kernels may be new. It times none.

    Call it as `choose_backend`, whose kept choice says that every candidate has passed.
    """
    names, entry = candidates(calls), _entry(calls, cache_dir)
    if name not in names or len(names) == 1 or (entry and entry.exists()):
        return name in names
    work = dict[str, list[Call]]()
    for call in calls:
        work.setdefault(resolve_backend(name, call), []).append(call)
    return all(
        Trial("attention", backend, cache_dir).passes(partial(_excess, own))
        for backend, own in work.items()
    )


def _entry(calls: Sequence[Call], cache_dir: Path | None) -> Path | None:
    return cache_dir and cache_dir / f"attention-{fingerprint(list(calls))}.txt"


def _excess(calls: Sequence[Call], backend: str) -> str | None:
    for call in calls:
        if (error := largest_error(backend, call)) > TOLERANCE[call.dtype]:
            return f"{error:.3g}, for {call}"
    return None


def largest_error(backend: str, call: Call) -> float:
    """The worst relative error among the output and the gradients; infinite if one is NaN.

    The call is cut down until the reference's scores fit. Lengths keep their remainders, since
    the last block is where kernels go wrong.
    """
    kv_heads = min(call.kv_heads, 2)
    q_len, kv_len = (min(n, _LONGEST_CHECK + n % 256) for n in (call.q_len, call.kv_len))
    small = dataclasses.replace(
        call,
        batch=min(call.batch, 2),
        q_len=q_len,
        kv_len=kv_len,
        heads=kv_heads * call.heads // call.kv_heads,
        kv_heads=kv_heads,
        window=call.window and max(1, call.window * kv_len // call.kv_len),
        soft_cap=call.soft_cap and min(call.soft_cap, _CHECKED_CAP),
    )
    errors, run = [], forward_and_backward(backend, small, **BACKENDS[backend].as_for(call))
    for at, documents in enumerate(_checked_documents(call)):
        results = run(*sample_inputs(small, documents))
        for pair in zip(results, _reference_results(small)[at], strict=True):
            found, expected = (np.asarray(x, np.float64) for x in pair)
            errors.append(np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-3))
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def _checked_documents(call: Call) -> tuple[int, ...]:
    """A few, and more than cuDNN has room for, which take other kernels."""
    return (3, 48) if call.segments else (1,)


@lru_cache(maxsize=4)
def _reference_results(call: Call) -> list[tuple[np.ndarray, ...]]:
    """Kept on the host, since every back end is held to the same ones."""
    run = forward_and_backward("reference", call)
    return jax.device_get([run(*sample_inputs(call, n)) for n in _checked_documents(call)])


def median_seconds(backend: str, call: Call) -> float:
    run, inputs = forward_and_backward(backend, call), sample_inputs(call)
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        jax.block_until_ready(run(*inputs))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def forward_and_backward(
    backend: str, call: Call, **options: object
) -> Callable[..., tuple[jax.Array, ...]]:
    """A jitted function from `Inputs` to the output and the gradients of q, k and v.

    `options` are keywords of that back end's own `attend`.
    """

    def run(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, dout: jax.Array) -> tuple:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            softmax = (call.head_dim**-0.5, call.soft_cap, sample_sinks(call))
            out, lse = BACKENDS[backend].attend(q, k, v, mask, *softmax, **options)
            if call.needs_lse:
                out += jnp.tanh(lse / 8).swapaxes(1, 2)[..., None].astype(out.dtype)
            return out

        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(dout)

    return jax.jit(run)


def sample_sinks(call: Call) -> jax.Array | None:
    """Sinks, if the call has them, that are large enough to matter among hundreds of keys."""
    return jnp.linspace(2, 6, call.heads, dtype=jnp.float32) if call.has_sinks else None


def sample_inputs(call: Call, documents: int = 3) -> Inputs:
    """Random operands. With segments, a sequence has uneven documents, then padding."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal((call.batch, *shape), np.float32), call.dtype)

    mask = Mask(call.causal, call.window)
    if call.positions:
        mask = mask.with_positions(call.batch, call.q_len, call.kv_len)
    if call.segments:
        length = max(call.q_len, call.kv_len)
        starts = rng.integers(length, size=(call.batch, 1, documents - 1))
        ids = (np.arange(length)[:, None] >= starts).sum(-1, dtype=np.int32)
        ids[:, length - length // 100 :] = PADDING
        q_ids, kv_ids = jnp.asarray(ids[:, : call.q_len]), jnp.asarray(ids[:, : call.kv_len])
        mask = dataclasses.replace(mask, q_segments=q_ids, kv_segments=kv_ids)
    if call.ahead:
        # Every other run of tokens attends both ways, and is long enough to cross tiles.
        run, offset = np.divmod(np.arange(call.q_len, dtype=np.int32), call.q_len // 7 + 2)
        ahead = run % 2 * (call.q_len // 7 + 1 - offset)
        mask = dataclasses.replace(mask, q_ahead=jnp.tile(ahead, (call.batch, 1)))
    return (
        normal(call.q_len, call.heads, call.head_dim),
        normal(call.kv_len, call.kv_heads, call.head_dim),
        normal(call.kv_len, call.kv_heads, call.value_dim),
        mask,
        normal(call.q_len, call.heads, call.value_dim),
    )
