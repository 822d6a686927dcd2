"""An open run, and the parts that it gives to the loop."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxtrain.checkpoint.manager import Checkpoints
from jaxtrain.checkpoint.part import Progress
from jaxtrain.config import Config
from jaxtrain.config.load import validate
from jaxtrain.core.activity import RESTORING, activity
from jaxtrain.core.batch import Batch
from jaxtrain.core.errors import UserError
from jaxtrain.core.files import explain_os_errors, write_atomically
from jaxtrain.core.patterns import TEXT, part_of
from jaxtrain.core.types import Shape
from jaxtrain.core.user_code import Factory, call, describe
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.prompts.corpus import PromptCorpus
from jaxtrain.data.streams.feed import Feed
from jaxtrain.data.user_source import Dataset
from jaxtrain.monitor.display import Display
from jaxtrain.monitor.goodput import GoodputTracker
from jaxtrain.monitor.metrics import TASK_PREFIX, MetricsFile, Row, iter_rows
from jaxtrain.monitor.mirrors import Mirrors
from jaxtrain.monitor.peak import peak_tflops
from jaxtrain.parallel.hosts import from_primary, is_primary, together
from jaxtrain.parallel.offload import from_shards
from jaxtrain.run.assets import load_pretrained, write_assets
from jaxtrain.run.batches import held_out_batches, training_batches
from jaxtrain.run.branch import Branch
from jaxtrain.run.corruption import corruption_checks
from jaxtrain.run.describing import describe_run
from jaxtrain.run.examples import keep_examples
from jaxtrain.run.history import History
from jaxtrain.run.model_checks import (
    check_causality,
    check_vocabulary,
    vocab_size,
)
from jaxtrain.run.on_policy import OnPolicy
from jaxtrain.run.planned import check_fit, check_room
from jaxtrain.run.rl import Reinforcement
from jaxtrain.run.rl_sampling import Player
from jaxtrain.run.rollback import Rollback
from jaxtrain.run.run_dir import RunFolder
from jaxtrain.run.samples import RunWriter, WriteSamples, as_text
from jaxtrain.run.sources import abstract_batch
from jaxtrain.run.stages import carried_weights, gains_tower, note_stage
from jaxtrain.run.start import Start
from jaxtrain.run.tasks.hook import ScoreTasks
from jaxtrain.run.tasks.scoring import Tasks
from jaxtrain.run.teacher import load_teacher
from jaxtrain.training.divergence import WINDOW, Divergence
from jaxtrain.training.hooks import Evaluate, Log, Periodic, Profile, TrialEvaluation
from jaxtrain.training.loop import Hook
from jaxtrain.training.rl.deferred import Deferred, MakeBatches
from jaxtrain.training.saving import Save, Signals
from jaxtrain.training.state import Params, TrainState
from jaxtrain.training.step import Step
from jaxtrain.training.stragglers import Stragglers

log = logging.getLogger(__name__)

_LOSSES = ("loss", "eval_loss", "eval_accuracy", "eval_cross_entropy")


@dataclass(frozen=True)
class Run:
    """An open run, as `open_run` gives it: the state, the batches and the hooks for `fit`.

    Example:
      >>> import jaxtrain
      >>> def train(run: jaxtrain.Run) -> jaxtrain.TrainState:
      ...     step = jaxtrain.build_step(run.config, run.mesh)
      ...     state, batches, hooks = run.state(step), run.batches(step), run.hooks(step)
      ...     return jaxtrain.fit(step, state, run.progress, batches, hooks)
    """

    config: Config
    """The config, with its sizes, `train.steps`, the layout and the back ends resolved."""
    mesh: Mesh
    """The device mesh."""
    progress: Progress
    """The step and the position in the data from which the run starts or resumes."""
    _corpus: Corpus | Dataset
    _folder: RunFolder
    _history: History
    _start: Start
    _checkpoints: Checkpoints
    _signals: Signals
    _goodput_tracker: GoodputTracker
    _examples: range
    _feed: Feed | None
    """The reader of the data, if that is a stream."""
    _rl: Reinforcement | None
    _final_checks: list[Callable[[], None]]
    """Called once the last checkpoint is written. One that raises fails the run."""

    @property
    def folder(self) -> Path:
        """`run.dir`, with its variables and `~` expanded."""
        return self._folder.path

    @property
    def data(self) -> Any:
        """The source of the training examples, or None for text."""
        return self._corpus.train.source if isinstance(self._corpus, Dataset) else None

    @property
    def stop_signal(self) -> int:
        """The number of the signal that has asked this process to stop, or 0."""
        return self._signals.received

    def state(self, step: Step) -> TrainState:
        """The newest checkpoint's state, or else the pretrained or the random one."""
        config, corpus = self.config, self._corpus
        for line in corpus.describe():
            log.info("%s", line)
        describe_run(config, self.mesh, step)
        size = vocab_size(config, corpus, step)
        check_vocabulary(config, corpus, size)
        if self._examples:
            batch = abstract_batch(config, corpus, config.train.sequences, step.batch_sharding)
            check_fit(config, step, batch)
        from_primary(lambda: self._keep_plan(step))
        if self._examples:
            from_primary(lambda: keep_examples(self._folder, corpus))
        together(step.reserve)
        if config.memory.stream != "none":
            from_primary(lambda: check_room(config, self._checkpoints, step, self.progress))
        if (branch := self._start.branch) and branch.is_new_stage:
            return self._next_stage(step, branch)
        if self.progress.step:
            return self._start.restore(step, is_finished=not self._examples)
        state = self._first_state(step)
        if size:
            check_causality(step, state, corpus, config.data.seq_len, size)
        return state

    def batches(self, step: Step) -> Iterator[tuple[int, Batch | Deferred]]:
        """The remaining batches, each as the examples consumed after it, and the sharded batch.

        In a run that samples, each is a stand-in, for which the last of `hooks` makes the real one.
        """
        if self._rl:
            return self._rl.batches(step, self.progress.step, self._examples, self._history.in_data)
        if self._on_policy:
            return self._on_policy.batches(step, self._examples, self._history.in_data)
        place = self._examples, self._history.in_data, self._feed
        return training_batches(self.config, self._corpus, step, *place)

    def hooks(self, step: Step) -> list[Hook]:
        """The hooks for logging, profiling, divergence, saving, evaluation and `train.hooks`."""
        config, resumed = self.config, self.progress.step
        metrics = MetricsFile(self._folder.metrics, resumed, 2 * WINDOW) if is_primary() else None
        hooks: list[Hook] = [self._log(metrics)] if metrics else []
        if config.profile:
            hooks.append(Profile(config.profile, self._folder.profile))
        hooks += self._guards(metrics)
        if self._rl:
            check = self._checkpoints.retention.check_metric
            hooks += self._rl.hooks(step, resumed, metrics, check)
        else:
            hooks += self._evaluations(step, metrics)
        hooks += [*self._scores(step, metrics), *self._samples(step)]
        has_accelerators = self.mesh.size > 1 and jax.default_backend() != "cpu"
        if config.faults.straggler_every and (has_accelerators or jax.process_count() > 1):
            hooks.append(Stragglers(config.faults.straggler_every))
        hooks += [self._own_hook(*each, step) for each in enumerate(config.train.hooks)]
        return [*hooks, MakeBatches(step.batch_sharding)] if self._rl or self._on_policy else hooks

    def summary(self) -> str:
        """The last losses and scores on record, for the primary process to print."""
        latest: Row = {}
        skipped = 0
        for row in iter_rows(self._folder.metrics):
            latest |= row
            skipped += row.get("skipped") is True
        scores = [key for key in latest if key.startswith(TASK_PREFIX)]
        own = ("reward", "eval_reward") if self._rl else _LOSSES
        losses = [
            f"{key} {'not finite' if latest[key] is None else format(latest[key], '.4f')}"
            for key in (*own, *scores)
            if key in latest
        ]
        where = f"{self._folder.path}: step {latest.get('step', self.progress.step)}"
        skips = [f"{skipped} step(s) skipped"] if skipped else []
        return "  ".join([where, *losses, *skips])

    def sample(self, step: Step, state: TrainState) -> str | None:
        """The model's text for the `sample` section, if there is one. All processes call it."""
        if not (section := self.config.sample):
            return None
        return as_text(self._writer.sample(step.model(state), section), section)

    @cached_property
    def _on_policy(self) -> OnPolicy | None:
        config, corpus = self.config, self._corpus
        if not (config.distill and config.distill.on_policy):
            return None
        assert isinstance(corpus, Corpus) and corpus.tokenizer
        return OnPolicy(corpus, Player(config, self.mesh, corpus.tokenizer, self._folder))

    @cached_property
    def _writer(self) -> RunWriter:
        if (tokenizer := self._corpus.tokenizer) is None:
            raise UserError("eval.tasks needs text and a tokenizer; set data.tokenizer")
        return RunWriter(self.config, self.mesh, tokenizer, self._folder)

    def _own_hook(self, at: int, hook: Factory, step: Step) -> Hook:
        built = call(f"train.hooks.{at}", hook.factory, args=hook.args, run=self, step=step)
        if not isinstance(built, Hook):
            raise UserError(
                f"train.hooks.{at}={hook.factory} must give a jaxtrain.Hook; it gave "
                f"{describe(built)}"
            )
        return built

    def _log(self, metrics: MetricsFile) -> Log:
        config, resumed, last = self.config, self.progress.step, self.config.train.steps or 0
        kind = self.mesh.devices.flat[0].device_kind
        peak = config.log.peak_tflops or peak_tflops(kind, config.train.dtype)
        mirrors = Mirrors(config.log, self._folder.path, config.model_dump(), resumed, last)
        display = Display(last, config.log.every, "tokens" if self.data is None else "examples")
        bulky = {"expert_load": Periodic(config.log.expert_load_every, last)}
        return Log(
            metrics, display, peak and peak * self.mesh.size, mirrors, self._goodput_tracker, bulky
        )

    def _evaluations(self, step: Step, metrics: MetricsFile | None) -> list[Hook]:
        config, size, most = self.config, self.config.train.batch_size, self.config.eval.max_rows
        sampler = self._on_policy if isinstance(self._corpus, PromptCorpus) else None
        load = sampler.held_out if sampler else partial(held_out_batches, config, self._corpus)
        if not (batches := load(step, most)):
            return []
        evaluated = from_primary(lambda: metrics and metrics.last_step("eval_loss")) or 0
        last, at_start = config.train.steps or 0, config.eval.at_start
        evaluation = Evaluate(config.eval.every, last, evaluated, at_start, step, batches)
        # A user's code, or a metric's name, may be wrong in a way that only an evaluation shows.
        metric = best.metric if (best := config.checkpoint.keep_best) else "eval_loss"
        is_safe = config.has_built_in_loss and metric == "eval_loss"
        if is_safe or evaluated or at_start or not self._examples:
            return [evaluation]
        first = load(step, min(most or size, size)) or batches
        check = self._checkpoints.retention.check_metric
        return [TrialEvaluation(replace(evaluation, batches=first), check), evaluation]

    def _scores(self, step: Step, metrics: MetricsFile | None) -> list[Hook]:
        section, last = self.config.eval, self.config.train.steps or 0
        if not section.tasks:
            return []
        done = from_primary(lambda: metrics and metrics.last_step(TASK_PREFIX)) or 0
        if done == last:
            return []
        when = section.tasks_every or section.every, last, done, section.at_start
        return [ScoreTasks(*when, self.config, step, self._writer, Tasks(section))]

    def _samples(self, step: Step) -> list[Hook]:
        section, folder, last = self.config.sample, self._folder, self.config.train.steps or 0

        def open_file() -> MetricsFile | None:
            """The samples after the checkpoint go, even if the run now writes none."""
            if section:
                folder.check_free(folder.samples)
            elif not folder.samples.exists() or folder.is_foreign(folder.samples):
                return None
            return MetricsFile(folder.samples, self.progress.step)

        file = together(lambda: open_file() if is_primary() else None)
        if not section:
            return []
        done = from_primary(lambda: file and file.last_step("samples")) or 0
        return [WriteSamples(section.every, last, done, False, section, step, self._writer, file)]

    def _guards(self, metrics: MetricsFile | None) -> list[Hook]:
        def before_saving() -> None:
            if metrics:
                metrics.sync()
                self._goodput_tracker.write()

        def recent_losses() -> list[Row]:
            rows = metrics.recent if metrics else ()
            return [{"loss": row["loss"], "skipped": row["skipped"]} for row in rows]

        config, last = self.config, self.config.train.steps or 0
        most, earlier = config.train.max_skipped_steps, from_primary(recent_losses)
        give_up = Rollback(config, self._history, self._checkpoints, self.progress)
        divergence = Divergence(most, config.rollback, last, earlier, self._start.trend, give_up)
        self._final_checks.append(partial(give_up.check_result, divergence.trend))
        is_first = not self._start.is_resumed
        sources = self._feed, self._rl.rollouts.arrays if self._rl else None
        save = Save(
            self._checkpoints, last, divergence, self._signals, before_saving, is_first, *sources
        )
        checks = corruption_checks(config, self._history, self._checkpoints, save.is_due)
        return [*checks, divergence, save]

    def _first_state(self, step: Step) -> TrainState:
        return step.init(self._pretrained(step), load_teacher(self.config, step.shapes.teacher))

    def _next_stage(self, step: Step, branch: Branch) -> TrainState:
        """A first state, but with the other run's weights and step."""
        config, source, before = self.config, branch.source, validate(branch.record["config"])
        log.info("Starting from the weights of step %d of %s", source.step, source.run.path)
        if gains_tower(config, before):
            weights = {k: w for k, w in self._pretrained(step).items() if part_of(k) != TEXT}
        else:
            weights, copy = {}, partial(branch.copy_assets, self._folder)
            from_primary(lambda: self._history.replace_assets(copy))
        note_stage(self._folder, source)
        with activity.doing(RESTORING):
            weights |= carried_weights(source, config, before, step.shapes)
        state = step.init(weights, load_teacher(config, step.shapes.teacher))
        like, taken = cast(Shape, step.shapes.step), np.array(self.progress.step, np.int32)
        return state._replace(step=from_shards(like, taken.__getitem__))

    def _pretrained(self, step: Step) -> Params:
        """Loads any published weights, and fills the run's `assets/`."""
        weights, source = load_pretrained(self.config, step.shapes.weights)
        write = partial(write_assets, self._folder, self.config, self._corpus, source)
        from_primary(lambda: self._history.replace_assets(write))
        return weights

    def _keep_plan(self, step: Step) -> None:
        """Saves the pipeline's schedule for the report. A finished run keeps the one it had."""
        if not self._examples:
            return
        if step.plan:
            log.info("%s", step.plan.summary())
        path = self._folder.pipeline
        with explain_os_errors(f"write {path}"):
            if self._folder.is_foreign(path):
                log.info("%s is no run's, so it stays, and the report will have no timeline", path)
            elif step.plan:
                write_atomically(path, json.dumps(step.plan.to_json()))
            else:
                path.unlink(missing_ok=True)
