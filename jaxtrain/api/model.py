"""`jaxtrain.load`, and the model that it returns."""

import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxtrain.api.arguments import Name, Overrides, as_name, as_overrides
from jaxtrain.api.guest import as_guest, each_as_guest, start_jax
from jaxtrain.api.logits import LogitsProgram
from jaxtrain.api.prompts import (
    adapter_numbers,
    as_prompts,
    as_sampling,
    encode,
    encode_scored,
    with_images,
)
from jaxtrain.config import Config
from jaxtrain.config.build import build_abstract_state
from jaxtrain.core.errors import UserError, either
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.export.adapter import export_adapter
from jaxtrain.export.assets import hold
from jaxtrain.export.held import HeldModel, weights_of
from jaxtrain.export.model import export_model
from jaxtrain.models.vision.base import VisionConfig
from jaxtrain.parallel.hosts import from_primary
from jaxtrain.parallel.memory import explain_memory_errors
from jaxtrain.run.assets import stop_ids
from jaxtrain.run.load_model import SavedModel, open_model
from jaxtrain.run.picture_token import with_picture_token
from jaxtrain.run.prompt_encoding import Encoded, decoded
from jaxtrain.run.reward_scores import RewardScorer
from jaxtrain.run.stacking import stack_adapters
from jaxtrain.run.tasks.likelihood import Scorer
from jaxtrain.run.tasks.scoring import Candidate, Tasks, scorer_for, task_options
from jaxtrain.run.text_generation import Completion, Writer

log = logging.getLogger(__name__)

_TOKENIZER_KEYS = ("data.tokenizer", "data.eos_token", "data.chat_template", "data.template_args")
KEYS = (
    *("mesh.*", "train.dtype", "model.factory", "model.args.*", "model.max_positions"),
    *(*_TOKENIZER_KEYS[:-1], "data.template_args.*", "data.seq_len"),
    *("data.image_folder", "data.image_urls", "data.image_pixel_limit", "data.ignore"),
    *("model.vision.min_pixels", "model.vision.max_pixels"),
)
_DTYPES = ("float32", "bfloat16", "float16")


class _Unset(float):
    """A default that can be told from the same number, given."""


_GREEDY = _Unset(0)


class LoadedModel:
    """A model on the devices, as `load` and `train` give it. All processes call every method."""

    config: Config
    """The model's config, and for a run that of its training too."""

    def __init__(
        self,
        saved: SavedModel,
        adapters: Mapping[str, str] | None = None,
        overrides: Sequence[str] = (),
    ) -> None:
        """Without `adapters` it reads no weight yet, and keeps none that only its writer needs."""
        self.saved, self.config, self._overrides = saved, saved.config, overrides
        self._module: Any = None
        self._writer: Writer | None = None
        self._written: list[jax.Array] = []
        """The weights of `module` that the writer was given."""
        self._adapters = list(adapters or ())
        self._stacked: Any = None
        """`module` with the adapters."""
        if isinstance(saved, HeldModel):
            _ = self._stop_ids
        if adapters:
            self._check_is_for_text()
            self._stacked = stack_adapters(saved, self.module, self.mesh, [*adapters.values()])

    def __repr__(self) -> str:
        return f"<LoadedModel {self.saved.name}: {self.config.model.family}>"

    @cached_property
    def mesh(self) -> Mesh:
        """The device mesh. By default it is tensor parallel over a host's devices."""
        return self.saved.mesh(is_for_decoding=True)

    @cached_property
    def prompting(self) -> Config:
        """The config, whose `data` says how prompts and their pictures are read."""
        return with_picture_token(self.config)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """It has `encode(text)`, `encode_chat(messages)` and `decode(ids)`, or is None."""
        return load_tokenizer(self.prompting.data) if self.config.data.tokenizer else None

    @property
    def module(self) -> Any:
        """The NNX module, in evaluation mode. A change to its weights holds for every method."""
        if self._module is None:
            self._module = self._read()
            self._written = jax.tree.leaves(weights_of(self._module)) if self._writer else []
            if not isinstance(self.saved, HeldModel):
                self.saved = hold(self.saved, weights_of(self._module))
                _ = self._stop_ids
            self.saved = replace(self.saved, weights={})  # The module has them now.
        return self._module

    @property
    def writer(self) -> Writer:
        """The generation engine with the tokenizer. It keeps its programs and its prefix cache."""
        self._check_is_for_text()
        if self.tokenizer is None:
            raise UserError(
                f"{self.saved.name} has no tokenizer.json; name one with data.tokenizer=PATH"
            )
        is_held = isinstance(self.saved, HeldModel)
        weights = jax.tree.leaves(weights_of(self.module)) if is_held else []
        if self._writer is None:
            parts = self.mesh, self.prompting, self.tokenizer, self._stop_ids
            self._writer = Writer(self._with_adapters() if is_held else self._read(), *parts)
        elif not all(map(operator.is_, weights, self._written)):
            self._writer.update(self._with_adapters())
        self._written = weights
        return self._writer

    def encode(self, prompt: object, chat: bool = False, *, images: object = None) -> list[int]:
        """The ids that `generate` gives one prompt, with a run of tokens for each picture."""
        if len(listed := as_prompts(prompt, "prompt")) != 1:
            raise UserError(f"encode takes one prompt; found {len(listed)}")
        (given,) = with_images(listed, images)
        return [*encode(given, self.tokenizer, self.prompting.data, chat).ids]

    def logits(self, ids: ArrayLike, *, images: object = None) -> np.ndarray:
        """The float32 logits `[batch, length, vocabulary]` of ids, which may show pictures."""
        self._check_is_for_text()
        with as_guest(), explain_memory_errors("give shorter sequences, or use more devices"):
            return self._logits(self.module, ids, images)

    def generate(
        self,
        prompts: object,
        max_tokens: int = 64,
        temperature: float | None = _GREEDY,
        chat: bool = False,
        *,
        images: object = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        adapter: str | Sequence[str | None] | None = None,
        batch_size: int | None = None,
        stream: bool = False,
    ) -> list[Completion] | Iterator[str]:
        """A `Completion` for [each prompt](python.md#generate), or with `stream` one's text."""
        sampling = as_sampling(
            max_tokens=max_tokens,
            temperature=None if temperature is _GREEDY else temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            stop=stop,
            seed=seed,
        )
        listed = with_images(as_prompts(prompts), images)
        adapters = adapter_numbers(adapter, self._adapters, len(listed))
        if stream and len(listed) != 1:
            raise UserError(f"stream=True takes one prompt; found {len(listed)}")
        if not (batch_size is None or (isinstance(batch_size, Integral) and batch_size > 0)):
            raise UserError(f"batch_size must be a whole number from 1; found {batch_size!r:.80}")
        with as_guest():
            (writer := self.writer).batch_size = batch_size and int(batch_size)
            encoded = partial(encode, tokenizer=self.tokenizer, data=self.prompting.data, chat=chat)
            if stream:
                prompt = encoded(listed[0])
                return each_as_guest(writer.stream(prompt, sampling, adapter=adapters[0]))
            return _checked([*writer.write(listed, encoded, sampling, adapters)])

    def score(self, texts: object, *, images: object = None) -> np.ndarray:
        """A [reward model's](reward-models.md#use-it) float32 score of each text or chat."""
        self.saved.check_is_reward_model()
        with as_guest(), explain_memory_errors("give shorter texts, or use more devices"):
            data, listed = self.prompting.data, with_images(as_prompts(texts, "texts"), images)

            def encoded(at: int) -> Encoded:
                try:
                    text = encode_scored(listed[at], self.tokenizer, data)
                    self._reward_scorer.check(text.ids)
                except UserError as error:
                    raise UserError(f"texts[{at}] is refused: {error}") from None
                return text

            scores = [np.zeros(0, np.float32)]
            for some in decoded(map(encoded, range(len(listed))), data):
                scores.append(self._reward_scorer(self.module, *some))
            return np.concatenate(scores)

    def evaluate(
        self,
        tasks: str | Sequence[str],
        *,
        include_path: Name | None = None,
        num_fewshot: int | None = None,
        limit: int | None = None,
        chat: bool = False,
        samples: bool = False,
        confirm_run_unsafe_code: bool = False,
    ) -> dict[str, Any]:
        """lm-eval's results on [these tasks](evaluation.md#benchmarks), and perhaps `samples`."""
        self._check_is_for_text()
        options = task_options(
            tasks=tasks,
            include_path=None if include_path is None else as_name("include_path", include_path),
            num_fewshot=num_fewshot,
            limit=limit,
            chat=chat,
            confirm_run_unsafe_code=confirm_run_unsafe_code,
        )
        with as_guest(), explain_memory_errors("lower model.max_positions, or use more devices"):
            loaded = Tasks(options)
            model = Candidate(self.config, self.module, self._scorer, writer := self.writer)
            writer.batch_size = None  # Not that of an earlier `generate`.
            return loaded.evaluate(model, samples=samples)

    def save(self, folder: Name, *, dtype: str | None = None, adapter: bool = False) -> str:
        """Writes the weights as [`jaxtrain export`](using.md#export) does. Returns their dtype."""
        if dtype not in (None, *_DTYPES):
            raise UserError(f"dtype must be {either(map(repr, _DTYPES))}; found {dtype!r:.80}")
        saved, out = self.saved, as_name("folder", folder)
        if saved.run and (given := [k for k in self._overrides if k.startswith(_TOKENIZER_KEYS)]):
            raise UserError(
                f"a run is saved with its own tokenizer, so {given[0].partition('=')[0]} would be "
                "lost; save it without that override, which you can give to the saved model"
            )
        with as_guest():
            if isinstance(saved, HeldModel):
                weights = saved.weights or weights_of(self.module)
                if jax.process_count() > 1:
                    weights = multihost_utils.process_allgather(weights, tiled=True)
                saved = replace(saved, weights=weights)
            write = export_adapter if adapter else export_model
            return from_primary(lambda: write(saved, out, dtype))

    @cached_property
    def _logits(self) -> LogitsProgram:
        return LogitsProgram(self.prompting, self.mesh)

    @cached_property
    def _scorer(self) -> Scorer:
        return scorer_for(self.config, self.mesh)

    @cached_property
    def _reward_scorer(self) -> RewardScorer:
        return RewardScorer(self.config, self.mesh)

    @cached_property
    def _stop_ids(self) -> set[int]:
        return stop_ids(self.saved.assets, self.tokenizer) if self.tokenizer else set()

    @explain_memory_errors("use more devices")
    def _read(self) -> Any:
        abstract = build_abstract_state(self.config, self.mesh)
        return abstract.model(self.saved.state(abstract.shapes).weights)

    def _with_adapters(self) -> Any:
        if self._stacked is None:
            return self.module
        nnx.update(self._stacked, nnx.state(self.module))
        return self._stacked

    def _check_is_for_text(self) -> None:
        if self.saved.is_reward_model:
            raise UserError(
                f"{self.saved.name} is a reward model, which predicts no token; call "
                "jaxtrain.load(MODEL).score(texts), or run jaxtrain eval without --tasks"
            )
        if isinstance(self.config.model, VisionConfig):
            raise UserError(
                f"{self.saved.name} holds a model of the family {self.config.model.family}, and "
                "this is for language models; in a program, call jaxtrain.load(MODEL).module"
            )


def load(
    model: Name,
    overrides: Overrides = (),
    *,
    average: bool = False,
    adapters: Mapping[str, Name] | None = None,
) -> LoadedModel:
    """Reads a model onto the devices, to generate with, to compute logits or scores, or to save.

    Args:
      model: a run, one of its checkpoints, a Hugging Face folder, a PEFT adapter or a hub name.
      overrides: each `section.key=value`, or a dict, with [these keys](python.md#load).
      average: whether to take the run's [averaged weights](optimizers.md#averaging).
      adapters: LoRA adapters of this model by name, among which `generate` chooses for each prompt.

    Example:
      >>> import jaxtrain
      >>> def greet(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
      ...     (reply,) = jaxtrain.load(name).generate("Hello!", chat=True)
      ...     return reply.text
    """
    name, overrides = as_name("the model", model), as_overrides(overrides)
    if not isinstance(adapters := adapters or {}, Mapping) or None in adapters:
        raise UserError(f'adapters must be like {{"name": PATH}}; found {adapters!r:.80}')
    paths = {key: as_name(f"adapters[{key!r}]", path) for key, path in adapters.items()}
    start_jax()
    with as_guest():
        loaded = LoadedModel(open_model(name, overrides, KEYS, average), paths, overrides)
        _ = loaded.module  # Now, since a run that goes on deletes its checkpoints.
        return loaded


def _checked(ordered: list[Completion]) -> list[Completion]:
    """The prompts' completions. A refusal is a warning, unless every prompt has one."""
    errors = [f"prompts[{at}] is refused: {r.error}" for at, r in enumerate(ordered) if r.error]
    if errors and len(errors) == len(ordered):
        raise UserError(errors[0] + (". So are all the others" if errors[1:] else ""))
    for message in errors:
        log.warning("%s", message)
    return ordered
