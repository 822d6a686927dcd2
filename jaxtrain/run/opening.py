"""Opens a run. What can be refused without a model is refused here, before any compilation."""

import math
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import jax

from jaxtrain.checkpoint.part import Progress
from jaxtrain.checkpoint.paths import StoragePath
from jaxtrain.config import Config, auto
from jaxtrain.config.asked import asked_tree
from jaxtrain.config.backends import attention_backend, with_checked_backends
from jaxtrain.config.combinations import check_steps
from jaxtrain.config.rl_batches import steps_per_batch
from jaxtrain.config.schema import amend
from jaxtrain.config.tree import Tree
from jaxtrain.core.errors import RolledBack, Stopped, UserError
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.prompts.corpus import PromptCorpus
from jaxtrain.data.streams.feed import Feed
from jaxtrain.data.user_source import Dataset
from jaxtrain.monitor.compilation import track_compilation
from jaxtrain.monitor.goodput import GoodputTracker
from jaxtrain.monitor.wandb import check_installed, forget_run
from jaxtrain.monitor.watchdog import watching
from jaxtrain.parallel import hosts
from jaxtrain.parallel.memory import explain_memory_errors
from jaxtrain.parallel.mesh import has_bfloat16
from jaxtrain.run.accumulation import with_accumulation, with_former_accumulation
from jaxtrain.run.branch import Origin
from jaxtrain.run.changes import with_former_defaults
from jaxtrain.run.history import History
from jaxtrain.run.kept_records import keep_copies, with_copies
from jaxtrain.run.moving import bring_local_levels, check_store, former_folder, has_record, is_copy
from jaxtrain.run.on_policy import check_mix
from jaxtrain.run.planned import early_layout, lay_out
from jaxtrain.run.rates import check_cooldown, with_cooldown, with_warmup
from jaxtrain.run.resuming import check_finished, check_resume, note_changes
from jaxtrain.run.reward_origins import reward_origins
from jaxtrain.run.rl import Reinforcement
from jaxtrain.run.run import Run
from jaxtrain.run.run_dir import Record, RunFolder
from jaxtrain.run.samples import check_sample
from jaxtrain.run.sources import Streamed, open_data
from jaxtrain.run.stages import check_new_parts
from jaxtrain.run.start import Start
from jaxtrain.run.tasks.harness import check_extra
from jaxtrain.run.teacher import with_teacher
from jaxtrain.run.untrained import with_token_rows
from jaxtrain.training.saving import Signals

# A network file system may take a while to show one host what another has just written.
_SHARED_FOLDER_SECONDS = 65
_TO_SAVE_MEMORY = (
    "set mesh=auto, or raise train.microbatches, set train.remat to full or streamed, or shard "
    "over more devices with mesh.fsdp or mesh.context; in a pipeline, use 1f1b and no "
    "keep_gathered; for weights that do not fit, set memory.offload_optimizer=1 or "
    "memory.stream=host"
)


def open_run(
    config: Config, data: object = None, eval_data: object = None
) -> AbstractContextManager[Run]:
    """Builds the mesh, prepares the data and takes the run folder, on every process.

    On leaving, it waits for the last checkpoint to be written, and raises `RunError` if the run
    has diverged.

    Args:
      data, eval_data: in place of `data.train`, each a `Source`, arrays in a dict or a tuple, or
        a `datasets.Dataset` or `IterableDataset`. `data` may be a `Stream`.

    Example:
      >>> import tempfile
      >>> import numpy as np
      >>> import jaxtrain
      >>> folder = tempfile.TemporaryDirectory()
      >>> sections = {"model": {"family": "custom"}, "train": {"epochs": 2, "batch_size": 16}}
      >>> config = jaxtrain.load_config(sections, [f"run.dir={folder.name}"])
      >>> with folder, jaxtrain.open_run(config, {"x": np.ones((64, 3))}) as run:
      ...     run.config.train.steps
      8
    """
    return open_run_as(config, data, eval_data, is_guest=False)


@contextmanager
def open_run_as(config: Config, data: object, eval_data: object, is_guest: bool) -> Iterator[Run]:
    """`open_run`. A guest's process goes on afterwards: no hang ends it, and no signal is lost."""
    track_compilation()
    hosts.check_same("config", config.model_dump())
    hosts.from_primary(lambda: check_installed(config.log))
    hosts.from_primary(lambda: check_extra(config.eval))
    folder = RunFolder(config.run.dir)
    goodput_tracker = GoodputTracker(folder.goodput)
    earlier = hosts.from_primary(folder.trained_record)
    if earlier and config.checkpoint.dir == earlier["config"]["checkpoint"]["dir"]:
        moved = hosts.from_primary(lambda: folder.store_name(earlier))
        config = amend(config, checkpoint={"dir": moved})
    config = with_former_accumulation(config, earlier)
    asked = asked_tree(config)
    origin = Origin(config.run.start_from)
    records = earlier, {} if earlier else origin.record
    config = with_former_defaults(config, earlier or origin.record)
    config = amend(config, train={"dtype": hosts.from_primary(lambda: _dtype(config, earlier))})
    # Tokenising may take long, so a layout that needs nothing of the data is checked before it.
    early = early_layout(config)
    data, eval_data = hosts.together(lambda: with_copies(config, folder, data, eval_data))
    config, corpus = open_data(config, data, eval_data, *records)

    with ExitStack() as stack:
        stream = corpus.stream(config.run.seed) if isinstance(corpus, Streamed) else None
        if stream:
            stack.callback(stream.close)
        config = hosts.together(lambda: with_token_rows(config, corpus, *records))
        if not earlier:
            hosts.together(partial(check_new_parts, config, records[1]))
        check_mix(config, corpus)
        config = with_teacher(config, corpus.tokenizer, *records)
        sample, section = config.sample, config.data
        hosts.together(lambda: check_sample(sample, corpus.tokenizer, config.model, section))
        layout, mesh = early or lay_out(config)
        layout = layout.with_teacher(config.teacher)
        hosts.check_same("data", [corpus.digest, corpus.eval_digest])
        metric = best.metric if (best := config.checkpoint.keep_best) else ""
        held_out = corpus.held_out_problems if isinstance(corpus, PromptCorpus) else corpus.eval
        if metric.startswith("eval_") and not held_out:
            raise UserError(f"checkpoint.keep_best needs held-out data for {metric}; set data.eval")

        stack.enter_context(explain_memory_errors(_TO_SAVE_MEMORY))
        hosts.from_primary(lambda: stack.enter_context(folder.locked()))
        record = _take_folder(folder, config, asked, corpus)
        stack.enter_context(watching(config.faults, folder.path, may_exit=not is_guest))
        history = History(folder, record)
        start = Start(config, asked, corpus, folder, history, origin)
        steps, examples = _remaining(config, corpus.epoch_size, history.skipped, start.progress)
        _check_epochs(config, steps)
        config = with_warmup(config, range(start.progress.step, steps), start.schedule_source)
        if start.branch:
            check_cooldown(config, start.branch.record, start.progress.step)
        if earlier and examples:
            first = start.progress.step + 1
            record["changes"] += note_changes(record, config, asked, corpus, first)
        elif earlier:
            hosts.from_primary(lambda: check_finished(folder, record, config, asked, corpus))
        if origins := reward_origins(config, earlier):
            record["reward_models"] = origins
        record |= _facts(folder, config, asked, corpus) | {"last_step": steps}
        record.pop("records", None)
        if copies := hosts.from_primary(lambda: keep_copies(folder, data, eval_data)):
            record["records"] = copies
        derived = {name: getattr(config, name) for name in ("model", "data", "lora", "schedule")}
        layout = with_accumulation(layout.model_copy(update=derived), mesh, record)
        record["attention"] = hosts.from_primary(lambda: attention_backend(layout, mesh, record))

        checkpoints = start.settle(is_finished=not examples)
        signals = stack.enter_context(closing(Signals()))
        if examples and hosts.is_primary():
            goodput_tracker.begin(history.attempt, start.progress.step)
        stack.push(lambda kind, *_: goodput_tracker.write(is_orderly_end=kind in (None, Stopped)))
        stack.callback(checkpoints.close)
        train = {"steps": steps, "epochs": None, "attention": record["attention"]["backend"]}
        resolved = with_cooldown(amend(layout, train=train), record)
        resolved = with_checked_backends(resolved, mesh, record)
        if examples and "mlp" in record:
            hosts.from_primary(lambda: folder.write(record))
        feed = rl = None
        if stream:
            place = start.progress.step, examples, history.in_data
            feed = stack.enter_context(closing(Feed(stream, *place, start.source_state())))
        if config.grpo and isinstance(corpus, PromptCorpus):
            rl = Reinforcement(resolved, mesh, corpus, folder, start.pending_rollouts())
            stack.callback(rl.close)
        parts = (corpus, folder, history, start, checkpoints, signals, goodput_tracker, examples)
        final_checks: list[Callable[[], None]] = []
        try:
            yield Run(resolved, mesh, start.progress, *parts, feed, rl, final_checks)
        except (RolledBack, Stopped) as end:
            checkpoints.finish()
            # The next attempt may be in this process, which would forget that it was asked to stop.
            if type(end) is RolledBack and (number := max(hosts.gather(signals.received))):
                raise Stopped(f"{end}, and has stopped for a signal", number) from None
            raise
        checkpoints.finish(last_step=steps)
        for check in final_checks:
            check()
        if is_guest and (number := max(hosts.gather(signals.received))):
            raise Stopped("Stopped by a signal, once the run had finished", number)


def _dtype(config: Config, record: Record) -> str:
    """The resolved `train.dtype`. Under `auto` a run keeps its first, on whatever devices."""
    if config.train.dtype == "auto" and record:
        return str(record["config"]["train"]["dtype"])
    return config.with_dtype(has_bfloat16()).train.dtype


def _take_folder(
    folder: RunFolder, config: Config, asked: Tree, corpus: Corpus | Dataset
) -> Record:
    """Refuses a folder that holds anything but this run. A new run's record is written."""

    def check() -> Record:
        folder.check_names()
        if record := folder.trained_record():
            check_resume(folder, record, config, asked, corpus)
        check_store(config, folder, record)
        return record

    def begin() -> Record:
        stale = folder.read_record() if folder.record.exists() else {}
        record: Record = {"changes": [], "attempts": [], "rollbacks": [], "assets": []}
        record["accumulation"] = {}
        # A corruption in the first step counts too, or one that recurs would never end the run.
        record |= {key: stale[key] for key in ("assets", "corruptions") if key in stale}
        record |= _facts(folder, config, asked, corpus) | {"data_rules": corpus.rules}
        folder.write(record)
        return record

    def leave_former(record: Record) -> str | None:
        """The folder that the run was moved from, if no other run has been started there."""
        if is_copy(folder, record):
            forget_run(folder.path)  # W&B's run stays the original's.
        former = former_folder(folder, record)
        return str(former.path) if former and not has_record(former) else None

    record = hosts.from_primary(check)
    _check_shared("run.dir", folder.path)
    if name := config.checkpoint.dir:
        _check_shared("checkpoint.dir", folder.store(name).path)
    if not record:
        return hosts.from_primary(begin)
    if former := hosts.from_primary(lambda: leave_former(record)):
        hosts.together(lambda: bring_local_levels(config, folder, Path(former)))
    return record


def _facts(folder: RunFolder, config: Config, asked: Tree, corpus: Corpus | Dataset) -> Record:
    """The part of the record that each attempt renews."""
    place = {"path": str(folder.path.resolve())}
    digests: Record = {"data": corpus.digest, "eval_data": corpus.eval_digest}
    digests |= {"data_revisions": corpus.revisions} if corpus.revisions else {}
    teacher = {"teacher": config.teacher.model_dump()} if config.teacher else {}
    return place | digests | teacher | {"config": auto.dump(config), "asked": asked}


def _remaining(
    config: Config, epoch_size: int, skipped: int, progress: Progress
) -> tuple[int, range]:
    """The run's last step, and the examples from here to there."""
    train, updates = config.train, steps_per_batch(config)
    done = progress.step // updates
    if train.epochs is not None:
        end, key = max(1, round(train.epochs * epoch_size)), f"train.epochs={train.epochs:g}"
        # A rollback near the end may have skipped the padding of the last batch too.
        end = max(end - skipped, min(end, progress.examples))
    else:
        left = (train.steps or 0) - progress.step
        batches = math.ceil((progress.step + left) / updates) - done if left > 0 else left
        end = progress.examples + batches * train.batch_size
        key = f"train.steps={train.steps}"
    if end < progress.examples:
        counted = ", which counts the steps of run.start_from too" if config.run.start_from else ""
        raise UserError(
            f"{config.run.dir} is at step {progress.step}, which is past {key}{counted}; raise "
            "that, or set another run.dir"
        )
    examples = range(progress.examples, end)
    last = (done + math.ceil(len(examples) / train.batch_size)) * updates
    if (steps := train.steps or max(last, progress.step)) >= 2**31:
        raise UserError(f"{key} makes {steps:,} steps, more than 32 bits can count; lower it")
    return steps, examples


def _check_epochs(config: Config, steps: int) -> None:
    """Refuses a step that is named in the config and that `train.epochs` does not reach."""
    if config.train.epochs is not None:
        try:
            check_steps(config, steps)
        except UserError as error:
            raise UserError(f"{error}, which train.epochs={config.train.epochs:g} gives") from None


def _check_shared(key: str, folder: StoragePath) -> None:
    """Refuses a folder that not all hosts see, in which checkpoints would lack shards."""
    if jax.process_count() == 1:
        return
    probe = folder / hosts.from_primary(lambda: f".probe-{uuid.uuid4().hex}")

    def wait_for_probe() -> None:
        deadline = time.monotonic() + _SHARED_FOLDER_SECONDS
        while not probe.exists():
            if time.monotonic() > deadline:
                raise UserError(f"{key}={folder} must be on storage that all hosts share")
            time.sleep(0.5)

    hosts.from_primary(probe.touch)
    try:
        hosts.together(wait_for_probe)
    finally:
        if hosts.is_primary():
            probe.unlink()
