"""Detects silent data corruption (SDC): it compares replicas, and takes some steps twice.

Every decision follows from values that all processes have, so all decide alike.
"""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn, Protocol

import jax

from jaxtrain.checkpoint.part import Progress
from jaxtrain.core.activity import CHECKING, activity
from jaxtrain.core.batch import Batch
from jaxtrain.monitor.metrics import Row
from jaxtrain.parallel.hosts import from_primary, is_primary
from jaxtrain.parallel.offload import is_on_devices
from jaxtrain.training import checksums
from jaxtrain.training.checksums import Checksums, Pending, collect, disagreeing, dispatch
from jaxtrain.training.divergence import SPIKE_SIGMAS, WINDOW, is_spike
from jaxtrain.training.loop import Hook, StepFunction
from jaxtrain.training.objectives import Terms
from jaxtrain.training.repeat import (
    TRIALS,
    Trial,
    odd_one_out,
    promises_same_bits,
    repeat,
    unsteady_devices,
)
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import Step

log = logging.getLogger(__name__)

_SHARE = 0.004
"""The share of the time for the repeats, and again for the checksums of each step's weights."""
_FIRST_INTERVAL = 500
"""The steps between repeats until their cost is known."""
_SPIKES_AHEAD = 3
"""How many repeats loss spikes may borrow from the periodic ones to come."""
_PROOF_STEPS = 100
"""Replicas that have agreed for so many steps show that the program keeps them alike."""
_FLAG = "XLA_FLAGS=--xla_gpu_deterministic_ops=true"


class Finding(NamedTuple):
    """A corruption. Devices are indices in `jax.devices()`."""

    step: int
    what: str
    seen_on: set[int]
    culprits: set[int]
    """The devices that are shown to be at fault. The others may only have got its result."""
    tie: Checksums | None = None
    """Replicas with no majority, between which a replay of the run up to `step` can decide."""


class Ledger(Protocol):
    """What outlives an attempt: the last clean check, and the last finding."""

    @property
    def last(self) -> Finding | None: ...

    def note_clean(self, step: int) -> None: ...

    def go_back(self, finding: Finding) -> NoReturn: ...

    def break_tie(self, culprits: set[int]) -> None: ...


class Corruption(Hook):
    """Ends an attempt whose state is corrupt. It goes before the hook that saves.

    Args:
      every: the steps between repeats, or None to keep the checks under 1% of the time.
      may_save: whether a step's state may be saved, so that its replicas must be compared first.
      spike_sigmas: how far the loss must rise for a step to be suspect.
    """

    def __init__(
        self,
        every: int | None,
        last_step: int,
        may_save: Callable[[int], bool],
        ledger: Ledger,
        spike_sigmas: float = SPIKE_SIGMAS,
    ) -> None:
        self._sigmas = spike_sigmas
        self._last_step, self._may_save, self._ledger = last_step, may_save, ledger
        self._is_auto, self._interval = every is None, every or _FIRST_INTERVAL
        self._is_exact = self._is_repeatable = promises_same_bits()
        self._compares, self._has_warned = True, False
        self._trail: dict[int, list[Pending]] = {}
        """The checksums of the weights after each step since the last comparison."""
        self._stride = 1
        self._losses: deque[float] = deque(maxlen=WINDOW)
        self._step_seconds: deque[float] = deque(maxlen=WINDOW)
        self._is_spiking, self._check_began = False, 0.0

    def wrap(self, step: StepFunction) -> StepFunction:
        if not isinstance(step, Step) and is_primary():
            log.warning("fit's step is not build_step's and may have effects, so none is repeated")
        return partial(self._take, step)

    def start(self, state: TrainState, progress: Progress) -> None:
        self._first = self._taken = self._agreed = progress.step
        self._next = progress.step + 1
        """The next step to repeat. An attempt's first tries hosts that may be new."""
        self._periodic = (self._next // self._interval + 1) * self._interval
        with activity.doing(CHECKING):
            self._compare(state)  # A state from another run or level is saved at once.
            self._replay(state)

    def record(self, row: Row) -> None:
        if "skipped" not in row:
            return
        self._step_seconds.append(row["step_seconds"])
        was_spiking = self._is_spiking
        self._is_spiking = row["skipped"] or is_spike(self._losses, row["loss"], self._sigmas)
        if not row["skipped"]:
            self._losses.append(row["loss"])
        if self._is_spiking and not was_spiking:
            with activity.doing(CHECKING):
                self._review_trail()  # Now, before a rollback for divergence blames the data.
            has_room = self._periodic < self._taken + _SPIKES_AHEAD * self._interval
            if self._next > self._taken + 1 and (has_room or not self._is_auto):
                self._next = self._taken + 1
                self._periodic += self._interval if self._is_auto else 0

    def is_due(self, step: int) -> bool:
        # Also before a repeat, so that its time is not taken for that of the step before.
        is_tie = (last := self._ledger.last) is not None and last.step == step
        return self._is_check(step) or self._is_check(step + 1) or is_tie or self._may_save(step)

    def visit(self, state: TrainState, progress: Progress) -> None:
        step = progress.step
        with activity.doing(CHECKING):
            if self._is_check(step) or self._may_save(step):
                self._compare(state)
            self._replay(state)
            if self._is_check(step):
                # A spike may be the work of a fault that has passed, so its check vouches for none.
                if not self._is_spiking:
                    self._ledger.note_clean(step)
                self._plan(state)

    def _is_check(self, step: int) -> bool:
        return step in (self._next, self._last_step)

    def _take(
        self, step: StepFunction, state: TrainState, batch: Batch
    ) -> tuple[TrainState, Terms]:
        if self._compares and self._taken % self._stride == 0:
            self._trail[self._taken] = _dispatch_weights(state)
        if is_check := self._is_check(self._taken + 1):
            self._check_began = activity.seconds()[CHECKING]
            with activity.doing(CHECKING):
                self._compare(state)
        self._taken += 1
        if not (is_check and isinstance(step, Step)):
            return step(state, batch)
        state, metrics, trials = repeat(step, state, batch, self._is_repeatable)
        with activity.doing(CHECKING):
            self._judge(trials)
        return state, metrics

    def _compare(self, state: TrainState) -> None:
        self._review_trail()
        if self._compares:
            if found := disagreeing(collect(dispatch(state._asdict(), only_replicas=True))):
                self._on_disagreement(self._taken, self._agreed, found)
            self._agreed = self._taken

    def _review_trail(self) -> None:
        """Finds the first step after which the weights differed, where one side is still right."""
        trail, self._trail = self._trail, {}
        if trail and disagreeing(collect([each for some in trail.values() for each in some])):
            for step, pending in trail.items():
                if found := disagreeing(collect(pending)):
                    return self._on_disagreement(step, step - self._stride, found)

    def _on_disagreement(self, step: int, agreed: int, found: Checksums) -> None:
        last = self._ledger.last
        is_proven = agreed >= self._first + _PROOF_STEPS and not (last and last.step == step)
        if self._is_exact or is_proven:
            holders = {int(device) for sums in found.values() for device in sums}
            culprits, parts = checksums.outvoted(found), {name.split()[0] for name in found}
            what = f"the replicas of state.{' and state.'.join(sorted(parts))} differ"
            self._ledger.go_back(
                Finding(step, what, holders, culprits, None if culprits else found)
            )
        self._compares = False
        if is_primary():
            log.warning(
                "replicas differ after step %d, which this program's rounding may explain, so no "
                "host is blamed and they are compared no more; to be sure, set %s",
                *(step, _FLAG),
            )

    def _judge(self, trials: list[Trial]) -> None:
        step = self._taken
        if len(trials) < TRIALS and trials[0].checksums == trials[1].checksums:
            return
        if pair := odd_one_out(trials, self._is_repeatable):
            odd, usual = (trial.checksums for trial in pair)
            is_steady = sum(trial.checksums == usual for trial in trials) == TRIALS - 1
            seen_on = checksums.differing(odd, usual) if is_steady else set()
            culprits = checksums.refuted(odd, usual) if is_steady else set()
            what = f"one of {TRIALS} executions of the step gave another result"
            self._ledger.go_back(Finding(step, what, seen_on, culprits or unsteady_devices()))
        if self._is_repeatable and (culprits := unsteady_devices()):
            self._ledger.go_back(Finding(step, "the step does not repeat", culprits, culprits))
        if not self._has_warned and is_primary():
            log.log(
                logging.WARNING if self._is_exact else logging.INFO,
                "The step's bits are not repeatable, so repeats compare only its loss and gradient "
                "norm; %s",
                "look for randomness in its callbacks"
                if self._is_exact
                else f"for bits, set {_FLAG}",
            )
        self._is_repeatable, self._has_warned = False, True

    def _replay(self, state: TrainState) -> None:
        """Breaks an earlier attempt's tie, if this one has come to the same step."""
        if (last := self._ledger.last) and last.tie and last.step == self._taken:
            self._compare(state)
            truth = collect(dispatch(state._asdict(), only_replicas=True))
            self._ledger.break_tie(checksums.refuted(last.tie, truth))

    def _plan(self, state: TrainState) -> None:
        """Sets the next repeat, and the steps between checksums, from what they have cost."""
        if self._is_auto and self._taken >= self._first + WINDOW:
            cost, began = activity.seconds()[CHECKING] - self._check_began, time.perf_counter()
            jax.block_until_ready([each.sums for each in _dispatch_weights(state)])
            costs = (cost, time.perf_counter() - began)
            allowed = _SHARE * statistics.median(self._step_seconds)
            interval, self._stride = from_primary(lambda: [math.ceil(c / allowed) for c in costs])
            self._interval = max(interval, WINDOW)
        if self._periodic <= self._taken:
            self._periodic = self._taken + self._interval
        self._next = self._periodic


def _dispatch_weights(state: TrainState) -> list[Pending]:
    """Starts the checksums of the trained weights. Any other fault shows in them a step later."""
    is_here = all(map(is_on_devices, jax.tree.leaves(state.params)))
    return dispatch({"params": state.params} if is_here else {}, only_replicas=True)
