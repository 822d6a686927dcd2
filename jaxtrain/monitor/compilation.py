"""Tracks JAX's compilations in `activity`, for goodput and the watchdog."""

import threading
from functools import cache

import jax

from jaxtrain.core.activity import COMPILING, activity
from jaxtrain.core.allocator import release_free_memory

_LONG_SECONDS = 2.0
"""A longer compilation leaves hundreds of MB, which would add to the program's first peak."""
_STAGES = {
    f"/jax/core/compile/{stage}_duration"
    for stage in ("jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile")
}


@cache
def track_compilation() -> None:
    """Registers the listeners, once. JAX reports a start as a scalar, and an end as a duration."""

    def is_compilation(event: str) -> bool:
        return event in _STAGES and threading.current_thread() is threading.main_thread()

    def began(event: str, value: object, **metadata: object) -> None:
        if is_compilation(event):
            activity.enter(COMPILING)

    def ended(event: str, duration_secs: float, **metadata: object) -> None:
        if is_compilation(event) and activity.task == COMPILING:
            if duration_secs > _LONG_SECONDS:
                release_free_memory()
            activity.leave()

    jax.monitoring.register_scalar_listener(began)
    jax.monitoring.register_event_duration_secs_listener(ended)
