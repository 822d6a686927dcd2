"""Compiles paged attention for H100s, and reads what ptxas says of the Hopper kernel."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.absent_h100 import COMPILER_OPTIONS, h100s
from kernels_pallas.paged_attention import Call, append, paged_attention, pool_shapes
from tests.support import ptxas

pytestmark = ptxas.MARKS

CASES = {
    "sharded decoding": (Call(32, 8, 128, 128, 64, "bfloat16", devices=8), 64, 1),
    "prefill with a window": (Call(9, 3, 64, 64, 64, "float16", window=4096), 4, 128),
    "latent": (Call(16, 16, 192, 128, 64, "bfloat16"), 1, 1),
    "widest": (Call(8, 4, 256, 256, 64, "bfloat16", window=1024), 4, 128),
    "horizons": (Call(8, 4, 256, 256, 64, "bfloat16", window=1024), 4, 128, True),
    "chunked horizons": (Call(40, 8, 128, 128, 64, "bfloat16", 64, is_chunked=True), 4, 128, True),
    "a cap": (Call(8, 4, 256, 256, 64, "bfloat16", window=4096, soft_cap=50.0), 4, 128),
    "chunks and sinks": (
        Call(40, 8, 128, 128, 64, "bfloat16", 8192, is_chunked=True, has_sinks=True),
        4,
        128,
    ),
}


def compile_step(call, rows, q_len, has_horizons=False):
    """A layer's append and attention, on a donated pool of 8,192 pages on each GPU."""
    mesh = Mesh(np.array(h100s(call.devices)), ("context",))

    def step(keys, values, q, k, v, *sequences):
        pools = append(keys, values, k, v, *sequences, axis_name="context")
        options = {name: getattr(call, name) for name in ("window", "is_chunked", "soft_cap")}
        options["horizons"] = sequences[1] + 256 if has_horizons else None
        sinks = np.ones(call.heads, np.float32) if call.has_sinks else None
        out = paged_attention(q, *pools, *sequences, sinks=sinks, axis_name="context", **options)
        return *pools, out

    def typed(shape, dtype=call.dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    dims = (call.head_dim, call.value_dim)
    shapes = [*pool_shapes(8192, 64, call.kv_heads, *dims), (rows, q_len, call.heads, dims[0])]
    shapes += [(rows, q_len, call.kv_heads, dim) for dim in dims]
    inputs = [*map(typed, shapes), *(typed(s, "int32") for s in [(rows, 2048), (rows,), (rows,)])]
    mapped = jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(mapped, donate_argnums=(0, 1)).lower(*inputs).compile(COMPILER_OPTIONS)


def copies_no_pool(compiled):
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes < memory.alias_size_in_bytes / 4


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(
    "prefill with a window",
    "latent",
    "widest",
    "horizons",
    "chunked horizons",
    "a cap",
    "chunks and sinks",
)
def test_the_kernel_neither_spills_nor_serialises_wgmma_and_no_pool_is_copied(name, ptxas_log):
    compiled, log = compile_step(*CASES[name]), ptxas_log()
    assert [found[:4] for found in ptxas.REPORT.findall(log)] == [("paged_attention", *"000")]
    assert set(re.findall(r"\bC75\d\d\b", log)) <= {"C7519"}, log
    assert copies_no_pool(compiled)


def test_float32_falls_back_to_a_loop_that_copies_no_pool():
    compiled = compile_step(Call(32, 8, 128, 128, 64, "float32"), 64, 1)
    assert "mosaic_gpu" not in compiled.as_text() and copies_no_pool(compiled)
