"""Compiles the Hopper kernels for H100s, and reads what ptxas says of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.absent_h100 import COMPILER_OPTIONS, h100s
from kernels_pallas.attention import attention, mosaic
from tests.support import ptxas
from tests.support.mosaic_masks import mask_of

pytestmark = ptxas.MARKS

KERNELS = {"flash_attention_forward", "flash_attention_dq", "flash_attention_dkv"}
STORING = KERNELS ^ {"flash_attention_dq", "flash_attention_dq_stored"}
WIDE_KERNELS = {f"flash_attention_{x}" for x in ("forward", "dq", "dk", "dv")}

# Mosaic keeps what it has compiled for the life of the process. No other file uses this scale.
SCALE = 0.0987


def compile_gradient(loss, mesh, *operands):
    sharding = NamedSharding(mesh, P("batch"))
    operands = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), operands
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*operands)
        return lowered.compile(compiler_options=COMPILER_OPTIONS)


def compile_for_one_gpu(kind, *heads_and_dims, soft_cap=None):
    def loss(q, k, v, mask):
        return mosaic.attend(q, k, v, mask, SCALE, soft_cap)[0].astype(jnp.float32).sum()

    qkv = (jax.ShapeDtypeStruct((2, 8192, *shape), jnp.bfloat16) for shape in heads_and_dims)
    mesh = Mesh(np.array(h100s()[:1]), ("batch",))
    compile_gradient(loss, mesh, *qkv, mask_of(kind, 2, 8192, 8192))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "kind", ["none", "causal", "window", "causal+segments", "causal+window+segments+positions"]
)
@pytest.mark.sweep(
    "none-64",
    "causal-128",
    "window-64",
    "causal+segments-128",
    "causal+window+segments+positions-64",
)
def test_no_kernel_spills_or_serialises_wgmma(kind, dim, ptxas_log):
    compile_for_one_gpu(kind, (32, dim), (8, dim), (8, dim))
    stores = (kind, dim) == ("window", 128)  # The others' scores are too many to store.
    ptxas.assert_clean(ptxas_log(), STORING if stores else KERNELS, trade_registers=not stores)


def test_no_kernel_spills_or_serialises_wgmma_in_latent_attention(ptxas_log):
    compile_for_one_gpu("causal+segments", (128, 192), (128, 192), (128, 128))
    ptxas.assert_clean(ptxas_log(), WIDE_KERNELS)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.sweep("64", "128")
def test_no_kernel_spills_or_serialises_wgmma_with_a_soft_cap(dim, ptxas_log):
    compile_for_one_gpu("causal+window+segments", (16, dim), (4, dim), (4, dim), soft_cap=50.0)
    ptxas.assert_clean(ptxas_log(), WIDE_KERNELS if dim == 256 else KERNELS)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.sweep("64", "128", "256")
def test_no_kernel_spills_or_serialises_wgmma_where_queries_see_ahead(dim, ptxas_log):
    compile_for_one_gpu("causal+window+segments+ahead", (16, dim), (4, dim), (4, dim))
    ptxas.assert_clean(ptxas_log(), WIDE_KERNELS if dim == 256 else KERNELS)


@pytest.mark.parametrize(("kind", "dim"), [("causal+window+segments+ahead", 128), ("segments", 80)])
@pytest.mark.sweep("causal+window+segments+ahead-128", "segments-80")
def test_nor_does_one_for_pictures_that_stores_the_scores_gradient(kind, dim, ptxas_log):
    compile_for_one_gpu(kind, *[(4, dim)] * 3)
    ptxas.assert_clean(ptxas_log(), STORING, trade_registers=False)


@pytest.mark.parametrize("dim", [512])
@pytest.mark.sweep("512")
def test_wider_heads_take_the_portable_back_end_and_form_no_matrix_of_scores(dim):
    def loss(q, k, v, mask):
        return attention(q, k, v, mask).astype(jnp.float32).sum()

    q, kv = (jax.ShapeDtypeStruct((1, 65536, heads, dim), jnp.bfloat16) for heads in (8, 2))
    mesh, mask = Mesh(np.array(h100s(1)), ("batch",)), mask_of("causal+segments", 1, 65536, 65536)
    temporaries = compile_gradient(loss, mesh, q, kv, kv, mask).memory_analysis().temp_size_in_bytes
    assert temporaries < 8 * 65536**2 * 4 / 25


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
    # A device has one sequence, so it stores the scores' gradient. That dQ trades no registers.
    ptxas.assert_clean(log := ptxas_log(), STORING, trade_registers=False)
    assert {x[-1] for x in ptxas.REPORT.findall(log) if "stored" not in x[0]} == {"168"}
    assert all(name in text for name in STORING)
    assert "all-gather" not in text
