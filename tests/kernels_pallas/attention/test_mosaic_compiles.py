"""Compiles the Hopper kernels for H100s, and reads what ptxas says of them."""

import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.absent_h100 import COMPILER_OPTIONS, h100s
from kernels_pallas.attention import mosaic
from tests.support.mosaic_masks import mask_of

pytestmark = [
    pytest.mark.h100,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2"),
    pytest.mark.skipif(
        importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs the CUDA plugin"
    ),
]

KERNELS = {"flash_attention_forward", "flash_attention_dq", "flash_attention_dkv"}

# Mosaic keeps what it has compiled for the life of the process. No other file uses this scale.
SCALE = 0.0987

REPORT = re.compile(
    r"Function properties for (\w+)_mosaic_gpu_kernel\s+"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads\s+"
    r"ptxas info\s*: Used (\d+) registers"
)


@pytest.fixture
def ptxas_log(monkeypatch, capfd):
    """Reads ptxas's output. The compilation cache is off, since a hit would skip ptxas."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield lambda: "".join(capfd.readouterr())
    jax.config.update("jax_enable_compilation_cache", was_enabled)
    compilation_cache.reset_cache()


def compile_gradient(loss, mesh, *operands):
    sharding = NamedSharding(mesh, P("batch"))
    operands = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), operands
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*operands)
        return lowered.compile(compiler_options=COMPILER_OPTIONS)


def assert_clean(log, kernels=KERNELS):
    reports = REPORT.findall(log)
    assert {name for name, *_ in reports} == kernels, log
    for name, stack, stores, loads, registers in reports:
        assert (stack, stores, loads) == ("0", "0", "0"), f"{name} spills"
        # With fewer to trade, the consumers would wait for their 240 for ever.
        assert registers == "168", name
    # Serialised wgmma is C7511 and its neighbours, and an ignored setmaxnreg is C7508. C7519 only
    # says that ptxas added a fence, which it does after the forward kernel's wait for its turn.
    assert set(re.findall(r"\bC75\d\d\b", log)) <= {"C7519"}, log


def compile_for_one_gpu(kind, *heads_and_dims):
    def loss(q, k, v, mask):
        return mosaic.attend(q, k, v, mask, SCALE)[0].astype(jnp.float32).sum()

    qkv = (jax.ShapeDtypeStruct((2, 8192, *shape), jnp.bfloat16) for shape in heads_and_dims)
    mesh = Mesh(np.array(h100s()[:1]), ("batch",))
    compile_gradient(loss, mesh, *qkv, mask_of(kind, 2, 8192, 8192))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "kind", ["none", "causal", "window", "causal+segments", "causal+window+segments+positions"]
)
def test_no_kernel_spills_or_serialises_wgmma(kind, dim, ptxas_log):
    compile_for_one_gpu(kind, (32, dim), (8, dim), (8, dim))
    assert_clean(ptxas_log())


def test_no_kernel_spills_or_serialises_wgmma_in_latent_attention(ptxas_log):
    compile_for_one_gpu("causal+segments", (128, 192), (128, 192), (128, 128))
    assert_clean(ptxas_log(), {f"flash_attention_{x}" for x in ("forward", "dq", "dk", "dv")})


@pytest.mark.parametrize(
    ("q_len", "kv_len", "heads", "kv_heads", "dtype", "kind"),
    [(8192, 8192, 32, 8, "bfloat16", "causal+segments"), (1001, 77, 6, 2, "float16", "segments")],
)
def test_a_sharded_scan_of_rematerialised_layers_compiles(
    q_len, kv_len, heads, kv_heads, dtype, kind, ptxas_log
):
    mesh = Mesh(np.array(h100s()), ("batch",))
    attend = jax.shard_map(
        lambda *operands: mosaic.attend(*operands, SCALE),
        mesh=mesh,
        in_specs=P("batch"),
        out_specs=P("batch"),
        check_vma=False,
    )

    def loss(q, k, v, mask):
        layer = jax.checkpoint(lambda x, _: attend(x, k, v, mask))
        out, lse = jax.lax.scan(layer, q, length=3)
        return out.astype(jnp.float32).sum() + lse.sum()

    q = jax.ShapeDtypeStruct((8, q_len, heads, 128), dtype)
    kv = jax.ShapeDtypeStruct((8, kv_len, kv_heads, 128), dtype)
    text = compile_gradient(loss, mesh, q, kv, kv, mask_of(kind, 8, q_len, kv_len)).as_text()
    assert_clean(ptxas_log())
    assert all(name in text for name in KERNELS)
    assert "all-gather" not in text
