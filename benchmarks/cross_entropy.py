"""Checks the cross-entropy against its reference on this device, or times it beside others."""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import kernel
from benchmarks.report import report
from benchmarks.timing import attempt, race
from kernels_pallas.cross_entropy import checking, cross_entropy, resolve_backend


class Case(NamedTuple):
    tokens: int
    dim: int
    rows: int
    dtype: str = "bfloat16"
    soft_cap: float | None = None

    def backend(self) -> str:
        return resolve_backend("auto", dim=self.dim, rows=self.rows, dtype=self.dtype)


CHECKS = {
    "llama3's vocabulary, two chunks": Case(8192, 1024, 128256),
    "odd shapes, capped, float16": Case(1001, 576, 6288, "float16", 30.0),
}
TIMINGS = {
    "llama3-1b, 4 rows of 8,192": Case(32768, 2048, 128256),
    "llama3-8b, 2 rows of 8,192": Case(16384, 4096, 128256),
}
WHOLE = "whole logits"


def with_whole_logits(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    """What plain XLA does best: float32 logits, and all three matmuls in 16 bits."""
    logits = _project(hidden, table)
    picked = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    return jnp.sum(weights * (jax.nn.logsumexp(logits, axis=1) - picked))


@jax.custom_vjp
def _project(hidden: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.dot(hidden, table.astype(hidden.dtype).T, preferred_element_type="float32")


def _project_backward(operands: tuple, dlogits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Autodiff would multiply a float32 `dlogits`, at half the speed or less."""
    hidden, table = operands
    dlogits = dlogits.astype(hidden.dtype)
    dtable = jnp.dot(dlogits.T, hidden, preferred_element_type="float32")
    return dlogits @ table.astype(hidden.dtype), dtable


_project.defvjp(lambda *operands: (_project(*operands), operands), _project_backward)


def operands(case: Case) -> tuple[jax.Array, ...]:
    """The table is float32, as in training."""
    first, second, third = jax.random.split(jax.random.key(0), 3)
    return (
        jax.random.normal(first, (case.tokens, case.dim), case.dtype),
        jax.random.normal(second, (case.rows, case.dim)) / case.dim**0.5,
        jax.random.randint(third, (case.tokens,), 0, case.rows),
        jnp.ones(case.tokens),
    )


def compile_step(who: str, inputs: Any) -> jax.stages.Compiled:
    """The loss and both gradients. With Triton off, a GPU uses cuBLAS and compiles quickly."""
    loss: Callable[..., jax.Array]
    loss = with_whole_logits if who == WHOLE else partial(cross_entropy, backend=who)
    lowered = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*inputs)
    return lowered.compile(compiler_options={"xla_gpu_enable_triton_gemm": False})


def check(name: str, case: Case) -> bool:
    errors = attempt(partial(checking.errors, case.backend(), *case))
    agrees = not isinstance(errors, str) and checking.agrees(errors, case.dtype)
    report(case=name, backend=case.backend(), relative_errors=errors, agrees=agrees)
    return agrees


def measure(name: str, case: Case) -> bool:
    """A speed is the median ratio over the rounds. Memory is what is not an operand or a result."""
    inputs, backend = jax.jit(operands, static_argnums=0)(case), case.backend()
    contestants = dict.fromkeys([backend, "portable", WHOLE])
    steps = {who: attempt(partial(compile_step, who, inputs)) for who in contestants}
    runs = {who: x if isinstance(x, str) else partial(x, *inputs) for who, x in steps.items()}
    times = race(runs, partial(report, case=name))
    memory = {who: steps[who].memory_analysis().temp_size_in_bytes for who in times}
    for who, seconds in times.items():
        median, flops = statistics.median(seconds), 6 * case.tokens * case.dim * case.rows
        facts = {"ms": 1e3 * median, "tflops": flops / median / 1e12, "gib": memory[who] / 2**30}
        for other, key in ((WHOLE, "whole_logits"), ("portable", "portable")):
            if other in times:
                facts[f"speed_over_{key}"] = float(np.median(np.divide(times[other], seconds)))
                facts[f"memory_over_{key}"] = memory[who] / memory[other]
        report(case=name, contestant=who, **facts)
    return backend in times


def shrink(cases: kernel.Cases) -> kernel.Cases:
    name, case = list(cases.items())[-1]
    return {name: case._replace(tokens=64, dim=16, rows=104)}


if __name__ == "__main__":
    sys.exit(kernel.main({"check": (check, CHECKS), "time": (measure, TIMINGS)}, shrink))
