"""The text that a model writes during its run, for the `sample` section."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from flax import nnx
from jax.sharding import Mesh

from jaxtrain.checkpoint.part import Progress
from jaxtrain.config import Config
from jaxtrain.core.errors import UserError, printable
from jaxtrain.core.hub import Repository
from jaxtrain.core.section import Section
from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.families.base import Family
from jaxtrain.models.generation.request import check_prompt, token_budget
from jaxtrain.models.generation.shown import Shown
from jaxtrain.monitor.metrics import MetricsFile
from jaxtrain.parallel.hosts import from_primary
from jaxtrain.run.assets import stop_ids
from jaxtrain.run.prompt_encoding import decoded, encode_prompt, parsed
from jaxtrain.run.run_dir import RunFolder
from jaxtrain.run.text_generation import Writer
from jaxtrain.training.eval_config import SampleConfig
from jaxtrain.training.hooks import Scheduled
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import Step

log = logging.getLogger(__name__)

_LONGEST_SAMPLE = 2**15
"""In tokens, unless the model is meant for more. A run should not wait for more."""


def check_sample(
    sample: SampleConfig | None, tokenizer: Tokenizer | None, model: Section, data: DataConfig
) -> None:
    """Refuses, before a run's first step, a `sample` section that would fail later."""
    if sample is None:
        return
    if tokenizer is None:
        raise UserError("sample needs a tokenizer; set data.tokenizer, or remove the section")
    for text in sample.texts:
        key = "sample.prompt" + ("" if text == sample.prompt else f"s.{sample.prompts.index(text)}")
        try:
            encoded = encode_prompt(tokenizer, parsed(text, data, sample.chat, sample.images), data)
            (prompt,), (pictures,) = next(decoded([encoded], data))
            if not isinstance(model, Family):
                check_prompt(prompt, tokenizer.vocab_size, data.seq_len)
                continue
            budget = token_budget(model, prompt, sample)
            Shown(pictures, model.vision, len(prompt))  # It refuses a picture at the end.
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
        most = max(model.max_positions or 0, _LONGEST_SAMPLE)
        if not model.learns_positions and len(prompt) + budget > most:
            raise UserError(
                f"{key} has {len(prompt):,} tokens and sample.max_tokens={budget}, and "
                f"together they may be {most:,} at most; lower one of them"
            )


@dataclass
class RunWriter:
    """A run's `Writer`. Between uses it keeps its programs, and none of the devices' memory."""

    config: Config
    mesh: Mesh
    tokenizer: Tokenizer
    folder: RunFolder
    _writer: Writer | None = None

    @contextmanager
    def of(self, module: nnx.Module, make: Callable[..., Writer] = Writer) -> Iterator[Writer]:
        if self._writer:
            self._writer.update(module)
        else:
            assets = Repository(str(self.folder.assets))
            stops = from_primary(lambda: [*stop_ids(assets, self.tokenizer)])
            self._writer = make(module, self.mesh, self.config, self.tokenizer, stops)
        try:
            yield self._writer
        finally:
            self._writer.release()

    def sample(self, module: nnx.Module, section: SampleConfig) -> list[dict[str, str]]:
        """Each `prompt` with its `completion`."""
        with self.of(module) as writer:
            encode = partial(writer.encode, chat=section.chat, images=section.images)
            replies = list(writer.write(section.texts, encode, section))
        for error in filter(None, (reply.error for reply in replies)):
            log.warning("a prompt of the sample section was refused: %s", error)
        pairs = zip(section.texts, replies, strict=True)
        return [{"prompt": prompt, "completion": reply.text} for prompt, reply in pairs]


def as_text(samples: list[dict[str, str]], section: SampleConfig) -> str:
    between = "\n" if section.chat else ""
    return printable("\n\n".join(s["prompt"] + between + s["completion"] for s in samples))


@dataclass
class WriteSamples(Scheduled):
    section: SampleConfig
    step: Step
    writer: RunWriter
    file: MetricsFile | None
    """The run's file of samples, on the primary process."""

    def visit(self, state: TrainState, progress: Progress) -> None:
        samples = self.writer.sample(self.step.model(state), self.section)
        if self.file:
            self.file.append({"step": progress.step, "samples": samples})
            self.file.sync()
            if progress.step != self.last_step:  # That is the run's result, for its caller to show.
                log.info("At step %d: %s", progress.step, as_text(samples, self.section))
