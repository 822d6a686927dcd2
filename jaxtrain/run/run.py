"""An open run, and the parts that it gives to the loop."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from jax.sharding import Mesh

from jaxtrain.checkpoint.manager import Checkpoints, Progress
from jaxtrain.config import Config
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.loader import load_batches
from jaxtrain.data.order import in_order
from jaxtrain.folder import RunFolder
from jaxtrain.monitor.display import Display
from jaxtrain.monitor.metrics import MetricsFile, read_rows
from jaxtrain.monitor.mirrors import Mirrors
from jaxtrain.monitor.peak import peak_tflops
from jaxtrain.parallel.hosts import from_primary, is_primary
from jaxtrain.train.hooks import Evaluate, Log, Profile, Save, StopWhenDiverged
from jaxtrain.train.loop import Hook
from jaxtrain.train.state import TrainState
from jaxtrain.train.step import Step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    config: Config
    """With the vocabulary's size, the number of steps and the attention back end settled."""
    mesh: Mesh
    _corpus: Corpus
    _folder: RunFolder
    _checkpoints: Checkpoints
    progress: Progress
    """Where the run starts from."""
    _examples: range

    def state(self, step: Step) -> TrainState:
        """The newest checkpoint's state, or else the initial one."""
        self._describe(step)
        if not self.progress.step:
            return step.init()
        what = "Resuming from" if self._examples else "This run has already finished, at"
        log.info("%s step %d", what, self.progress.step)
        return self._checkpoints.restore(self.progress.step, step.shapes)

    def batches(self, step: Step) -> Iterator[tuple[int, Any]]:
        """The batches that are left, each after the count of examples that it brings the run to."""
        source = self._corpus.source(self.config.run.seed, self._examples.stop)
        rows = self.config.train.batch_size
        return load_batches(source, self._examples, rows, step.batch_sharding)

    def hooks(self, step: Step) -> list[Hook]:
        """Logging, profiling, checkpoints, evaluation and the divergence check, in that order."""
        config, resumed, last = self.config, self.progress.step, self.config.train.steps or 0
        hooks: list[Hook] = []
        metrics = MetricsFile(self._folder.metrics, resumed) if is_primary() else None
        if metrics:
            kind = self.mesh.devices.flat[0].device_kind
            peak = config.log.peak_tflops or peak_tflops(kind, config.train.dtype)
            mirrors = Mirrors(config.log, self._folder.path, config.model_dump(), resumed, last)
            display = Display(last, config.log.every)
            hooks.append(Log(metrics, display, peak and peak * self.mesh.size, mirrors))
        if config.profile:
            hooks.append(Profile(config.profile, self._folder.profile))
        sync = metrics.sync if metrics else lambda: None
        hooks.append(Save(config.checkpoint.every, last, self._checkpoints, sync))
        if held_out := self._corpus.eval:
            count = min(len(held_out), config.eval.max_rows or len(held_out))
            source, rows = in_order(held_out, count), config.train.batch_size
            batches = partial(load_batches, source, range(count), rows, step.batch_sharding)
            evaluated = from_primary(lambda: metrics and metrics.evaluated_step) or 0
            hooks.append(Evaluate(config.eval.every, last, step.evaluate, batches, evaluated))
        return [*hooks, StopWhenDiverged(config.train.max_skipped_steps, last)]

    def summary(self) -> str:
        """The last losses on record, for the primary process to print."""
        latest = {k: v for row in read_rows(self._folder.metrics) for k, v in row.items()}
        losses = [
            f"{key} {'not finite' if latest[key] is None else format(latest[key], '.4f')}"
            for key in ("loss", "eval_loss")
            if key in latest
        ]
        return "  ".join([f"{self._folder.path}: step {latest.get('step', 0)}", *losses])

    def _describe(self, step: Step) -> None:
        train, device = self.config.train, self.mesh.devices.flat[0]
        count = sum(leaf.size for leaf in step.shapes.params.values())
        layout = ", ".join(f"{axis} {size}" for axis, size in self.mesh.shape.items())
        for line in self._corpus.describe():
            log.info("%s", line)
        log.info(
            "%s with %s parameters, in %s", self.config.model.family, f"{count:,}", train.dtype
        )
        log.info(
            "%d × %s (%s); %s attention",
            self.mesh.size,
            device.device_kind,
            layout,
            train.attention,
        )
        if is_primary() and (warmup := self.config.schedule.warmup_steps) > (train.steps or 0):
            log.warning("the run ends before schedule.warmup_steps=%d, below its peak rate", warmup)
        if device.platform != "cpu" and train.dtype == "float32":
            log.info("train.dtype=bfloat16 is much faster on this device")
