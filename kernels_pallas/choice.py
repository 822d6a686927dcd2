"""How every kernel goes from the name that it is given to a back end."""

import logging
from collections.abc import Callable, Mapping

from kernels_pallas.target import Target

log = logging.getLogger(__name__)

Excess = Callable[[str], object]
"""Gives a back end's errors against the reference if they are too large, and otherwise None."""


def choose(kernel: str, name: str, obstacles: Mapping[str, str | None]) -> str:
    """`name` or, for "auto", the first back end with no obstacle. Raises if `name` has one."""
    if name == "auto":
        return next(each for each, obstacle in obstacles.items() if not obstacle)
    if name not in obstacles:
        raise ValueError(f"no {kernel} back end is named {name!r}; use {['auto', *obstacles]}")
    if obstacle := obstacles[name]:
        raise ValueError(f"the {name} {kernel} back end cannot serve this call: {obstacle}")
    return name


def checked(
    kernel: str, first: str, why_not: Callable[[Target], str | None], excess: Excess
) -> str:
    """The back end to name: "auto", or "portable" if the `first` eligible one is wrong here."""
    if first != "portable":
        return "auto" if is_sound(kernel, first, excess) else "portable"
    if (target := Target.current()).is_hopper:
        log.warning("Taking the slower, portable %s over mosaic: %s", kernel, why_not(target))
    return "auto"


def is_sound(kernel: str, name: str, excess: Excess) -> bool:
    """Warns of a back end that is not."""
    log.info("Checking the %s %s on this device; naming a back end skips this", name, kernel)
    try:
        if (errors := excess(name)) is None:
            return True
        fault = f"it DISAGREES with the reference, by a relative error of {errors}"
    except Exception as failure:  # Compilers and drivers raise anything.
        fault = f"it FAILED with {type(failure).__name__}: {failure}"
    log.warning("Dropping the %s %s: %s", name, kernel, fault)
    return False
