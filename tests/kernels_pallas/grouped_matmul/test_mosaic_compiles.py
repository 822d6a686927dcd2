"""Compiles the grouped matmul for H100s, and reads what ptxas says of the Hopper kernels."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.absent_h100 import COMPILER_OPTIONS, h100s
from kernels_pallas.grouped_matmul import grouped_matmul
from tests.support import ptxas

pytestmark = ptxas.MARKS

KERNELS = {"grouped_matmul_forward", "grouped_matmul_transposed", "grouped_matmul_outer"}


def compile_products(m, k, n, groups, dtype, gpus=1, around=lambda product: product):
    """The product and both gradients, with these shapes on each GPU."""
    mesh = Mesh(np.array(h100s()[:gpus]), ("expert",))

    @partial(jax.shard_map, mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=False)
    def products(x, w, y, sizes):
        out, pull = jax.vjp(around(partial(grouped_matmul, sizes=sizes)), x, w)
        return out, *pull(y)

    types = [((m, k), dtype), ((groups, k, n), dtype), ((m, n), dtype), ((groups,), "int32")]
    sharding = NamedSharding(mesh, P("expert"))
    inputs = [jax.ShapeDtypeStruct((gpus * s[0], *s[1:]), d, sharding=sharding) for s, d in types]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(products).lower(*inputs).compile(compiler_options=COMPILER_OPTIONS)


@pytest.mark.parametrize(
    ("m", "k", "n", "groups"), [(98304, 2048, 1536, 128), (16384, 14336, 4096, 1)]
)
def test_no_kernel_spills_or_serialises_wgmma_and_nothing_is_transposed(m, k, n, groups, ptxas_log):
    text = compile_products(m, k, n, groups, "bfloat16").as_text()
    ptxas.assert_clean(ptxas_log(), KERNELS)
    assert all(name in text for name in KERNELS)
    assert not re.search(r"bf16\[\S+ (transpose|copy|pad)\(", text)


def test_odd_shapes_compile_in_a_sharded_scan_of_rematerialised_layers(ptxas_log):
    def scanned(product):
        def layers(x, w):
            layer = jax.checkpoint(lambda total, _: (total + product(x, w), None))
            return jax.lax.scan(layer, jnp.zeros((3, 320), x.dtype), length=2)[0]

        return layers

    compile_products(3, 64, 320, 4, "float16", gpus=8, around=scanned)
    ptxas.assert_clean(ptxas_log(), KERNELS)


def test_float32_falls_back_to_loops_that_hold_no_copy_for_each_group():
    compiled = compile_products(65536, 2048, 1536, 128, "float32")
    assert "mosaic_gpu" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 65536 * 1536 * 4
