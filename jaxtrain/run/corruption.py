"""What a run does about silent data corruption: it records it, names the host and goes back."""

import logging
import math
import os
import shlex
import subprocess
from collections.abc import Callable, Collection
from itertools import chain
from typing import NoReturn

import jax

from jaxtrain.checkpoint.manager import Checkpoints
from jaxtrain.config import Config
from jaxtrain.core.errors import FaultyHost, RolledBack, UserError
from jaxtrain.core.types import Json
from jaxtrain.parallel.hosts import from_primary, gather, host_name, is_primary
from jaxtrain.run.history import History
from jaxtrain.training.corruption import Corruption, Finding
from jaxtrain.training.divergence import SPIKE_SIGMAS
from jaxtrain.training.loop import Hook

log = logging.getLogger(__name__)

_LIMIT = 3
"""So many corruptions that go back to the same step end the run."""
_EXCLUDE = "JAXTRAIN_EXCLUDE_COMMAND"
_LISTED = 4


def corruption_checks(
    config: Config, history: History, checkpoints: Checkpoints, may_save: Callable[[int], bool]
) -> list[Hook]:
    """The hook that `faults.sdc_every` asks for, if any. All processes call it."""
    every, last = config.faults.sdc_every, config.train.steps or 0
    if every is None or (every == "auto" and jax.process_count() == 1):
        if history.record.get("verified", last) < last:
            del history.record["verified"]
            checkpoints.retention.verified_step = None
            history.write()  # Retention is about to forget the checkpoint that it stands for.
        return []
    ledger = RunLedger(history, checkpoints)
    sigmas = math.inf if config.grpo else SPIKE_SIGMAS  # Its loss is noise around 0.
    return [Corruption(None if every == "auto" else every, last, may_save, ledger, sigmas)]


class RunLedger:
    """Keeps the last clean check and the corruptions in `run.json`, and acts on them."""

    def __init__(self, history: History, checkpoints: Checkpoints) -> None:
        self._history, self._record, self._checkpoints = history, history.record, checkpoints
        held = [*chain(*checkpoints.held.values())] or [0]
        # A checkpoint from before any check is trusted, as is the oldest that is left.
        self._set_verified(min(max(self._record.get("verified", max(held)), min(held)), max(held)))

    @property
    def last(self) -> Finding | None:
        if not (entries := self._record.get("corruptions")):
            return None
        return Finding(
            entries[-1]["step"], entries[-1]["what"], set(), set(), entries[-1].get("tie")
        )

    def note_clean(self, step: int) -> None:
        self._set_verified(step)
        self._history.write()

    def go_back(self, finding: Finding) -> NoReturn:
        places = _places()
        entry: Json = {"step": finding.step, "what": finding.what}
        entry["culprits"] = [places[device] for device in sorted(finding.culprits)]
        if finding.culprits:
            where = f"the fault is in {_listed(entry['culprits'])}"
        elif finding.tie:
            entry["tie"] = finding.tie
            entry["places"] = {str(device): places[device] for device in sorted(finding.seen_on)}
            where = (
                f"there is no majority among {_listed(entry['places'].values())}, so a replay of "
                "the run will tell which is wrong"
            )
        else:
            seen = _listed([places[device] for device in sorted(finding.seen_on)])
            where = f"it shows on {seen}, but " if seen else ""
            where += "it may have come through a collective from any device, so no host is blamed"
        self._record.setdefault("corruptions", []).append(entry)
        self._end(entry, where)

    def break_tie(self, culprits: set[int]) -> None:
        entry = self._record["corruptions"][-1]
        del entry["tie"]
        places = entry.pop("places")
        entry["culprits"] = [places[str(device)] for device in sorted(culprits)]
        if culprits:
            self._end(entry, f"a replay shows that the fault was in {_listed(entry['culprits'])}")
        self._history.write()
        if is_primary():
            log.warning(
                "the replay of step %d matches none of the replicas that differed, so no host is "
                "blamed; the fault had spread, or the run is not repeatable. Test %s",
                *(entry["step"], _listed(places.values())),
            )

    def _set_verified(self, step: int) -> None:
        self._record["verified"] = self._checkpoints.retention.verified_step = step

    def _end(self, entry: Json, where: str) -> NoReturn:
        checkpoints, verified = self._checkpoints, self._record["verified"]
        checkpoints.wait(is_last=False)
        good = [step for step in chain(*checkpoints.held.values()) if step <= verified]
        entry["resumed"] = resumed = max(good, default=0)
        if not any(step <= resumed for step in checkpoints.held[checkpoints.shared.name]):
            self._record["has_saved"] = False
        self._history.abandon_after(resumed)

        message = f"silent data corruption at step {entry['step']}: {entry['what']}; {where}"
        blamed = {(each["process"], each["host"]) for each in entry["culprits"]}
        hosts = gather(_node_name())
        # Devices on several hosts do not fail at once; what joins them may have.
        faulty = {host for _, host in blamed}
        if is_named := len(faulty) == 1:
            from_primary(lambda: _exclude(*faulty))
        if sum(each["resumed"] == resumed for each in self._record["corruptions"]) >= _LIMIT:
            raise UserError(
                f"{message}. That is {_LIMIT} times since step {resumed}, from which the same "
                "command goes on; replace the hardware that run.json's corruptions name or, if the "
                "hosts differ in their arithmetic, set faults.sdc_every=null"
            )
        message += f". The run goes back to step {resumed}"
        if not is_named:
            raise RolledBack(message)
        # A replay may have been given other hosts, or the same in another order.
        same = {process for process, host in blamed if hosts[process : process + 1] == [host]}
        own = jax.process_index()
        raise FaultyHost(message, is_here=own in same if same else hosts[own] in faulty)


def _node_name() -> str:
    """This host's name as its scheduler knows it. A pod's own name is not its node's."""
    names = map(os.environ.get, ("JAXTRAIN_NODE_NAME", "SLURMD_NODENAME"))
    return next(filter(None, names), host_name())


def _places() -> list[Json]:
    """Each device's process, host, and number among that process's devices."""
    hosts = gather(_node_name())
    return [
        {"device": jax.local_devices(at).index(device), "process": at, "host": hosts[at]}
        for device in jax.devices()
        for at in [device.process_index]
    ]


def _listed(places: Collection[Json]) -> str:
    names = ["device {device} of process {process} on {host}".format(**each) for each in places]
    more = [f"{len(names) - _LISTED} more"] if len(names) > _LISTED else []
    return " and ".join([*names[:_LISTED], *more])


def _exclude(host: str) -> None:
    """Gives a faulty host's name to the command that keeps it out of the next attempt."""
    if command := os.environ.get(_EXCLUDE):
        try:
            subprocess.run([*shlex.split(command), host], check=True, timeout=60)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            # The error's text would show the command, and any token in it.
            log.warning("%s failed (%s); exclude %s yourself", _EXCLUDE, type(error).__name__, host)
