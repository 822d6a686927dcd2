"""Compiles a whole step on packed documents for A100s and B200s.

Each is compiled by a process of its own, since Mosaic keeps to one architecture in a process.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ptxas

pytestmark = ptxas.MARKS

LENGTH = 1536
COMPILE = """
import sys, jaxtrain
from benchmarks.absent_h100 import compile_step
print(compile_step(jaxtrain.load_config("llama3-1b", sys.argv[2:]), 2, sys.argv[1]).as_text())
"""


def compiled_with_no_spills(gpu, architecture, settings):
    """ptxas's log and the step's text."""
    command = [sys.executable, "-c", COMPILE, gpu, f"data.seq_len={LENGTH}", *settings]
    variables = {"MOSAIC_GPU_DUMP_PTXAS": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = done.stdout + done.stderr
    for name in ("forward", "dq", "dkv"):
        assert f"'flash_attention_{name}_mosaic_gpu_kernel' for '{architecture}'" in log
    for name, *spills, _ in ptxas.REPORT.findall(log):
        assert spills == ["0", "0", "0"] or "flash_attention" not in name, f"{name} spills"
    return log


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("gpu", "architecture"), [("a100", "sm_80"), ("b200", "sm_100a")])
@pytest.mark.sweep("a100-sm_80-64", "b200-sm_100a-128")
def test_packed_documents_take_kernels_that_spill_nothing_and_no_dense_mask(gpu, architecture, dim):
    settings = ["model.layers=1", "model.vocab_size=256", f"model.head_dim={dim}"]
    log = compiled_with_no_spills(gpu, architecture, settings)
    assert re.search(rf"\[\d+,{LENGTH},", log) and f"{LENGTH},{LENGTH}]" not in log


@pytest.mark.parametrize(("gpu", "architecture"), [("a100", "sm_80"), ("b200", "sm_100a")])
@pytest.mark.sweep("a100-sm_80", "b200-sm_100a")
def test_so_do_a_towers_heads_of_72_and_pictures_that_attend_both_ways(gpu, architecture):
    text = "layers: 1, dim: 256, heads: 2, vocab_size: 256, window: 512"
    tower = "tower: siglip, layers: 1, dim: 144, heads: 2, patch: 14, image_size: 384"
    model = f"model={{family: mistral, {text}, vision: {{{tower}, two_way: true}}}}"
    log = compiled_with_no_spills(gpu, architecture, [model, "data.patches=1458"])
    assert log.count("'flash_attention_dkv_mosaic_gpu_kernel' for") == 2
