"""What a process does once, before JAX starts."""

import jax

from jaxtrain.allocator import take_gpu_memory, tune_allocator
from jaxtrain.errors import UserError
from jaxtrain.monitor.display import log_to_stderr
from jaxtrain.parallel.hosts import is_primary, join_hosts, start_devices


def start_process(cpu_devices: int | None = None) -> None:
    """Tunes the allocators, joins the other processes of the run, if any, and sets up logging.

    Call it before any JAX computation. `cpu_devices` emulates that many devices in this process.
    """
    tune_allocator()
    take_gpu_memory()
    if cpu_devices is not None:
        if cpu_devices < 1:
            raise UserError(f"--cpu-devices must be at least 1; found {cpu_devices}")
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    join_hosts()
    if start_devices()[0].platform == "cpu" and jax.process_count() > 1:
        # With a warm cache, JAX 0.12.1's CPU processes deadlock inside the step.
        jax.config.update("jax_enable_compilation_cache", False)
    log_to_stderr(verbose=is_primary())


def start_on_cpu() -> None:
    """For work that needs no accelerator, and must leave those of a run in progress alone."""
    jax.config.update("jax_platforms", "cpu")
    log_to_stderr(verbose=True)
