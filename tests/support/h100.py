"""H100s that are not there, to compile for."""

from pathlib import Path

from jax.experimental import topologies

# Triton GEMMs need a GPU to be tuned on.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def h100s(hosts=1, per_host=8):
    description = Path(__file__).with_suffix(".txtpb").read_text()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology=f"1x{hosts}x{per_host}"
    ).devices
