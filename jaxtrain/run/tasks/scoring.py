"""Scores a model on lm-eval's tasks.

The primary process alone runs lm-eval, so the data is read once and generated code runs once. It
broadcasts each list of requests, and all processes answer it together.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from pydantic import ValidationError

from jaxtrain.config import Config
from jaxtrain.config.backends import with_checked_backends
from jaxtrain.config.schema import amend
from jaxtrain.config.validate import check_layout
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.models.families.base import Family
from jaxtrain.models.generation.config import Sampling
from jaxtrain.parallel.hosts import from_primary, is_primary, together
from jaxtrain.parallel.rules import shards
from jaxtrain.run.prompt_encoding import decoded
from jaxtrain.run.tasks.harness import Harness
from jaxtrain.run.tasks.likelihood import Scorer
from jaxtrain.run.tasks.pictures import unpacked
from jaxtrain.run.text_generation import Writer
from jaxtrain.training.eval_config import EvalConfig

_USUAL_LENGTH = 2048
"""lm-eval's limit for a model that states none."""


@dataclass(frozen=True)
class Candidate:
    """The model that is scored."""

    config: Config
    module: nnx.Module
    scorer: Scorer
    writer: Writer

    @property
    def max_length(self) -> int:
        model, seq_len = self.config.model, self.config.data.seq_len
        most = getattr(model, "max_positions", None) or seq_len
        # A published Mamba-2 states no limit, and then `max_positions` only follows `seq_len`.
        states_none = (
            isinstance(model, Family) and model.pretrained and not model.attention_layers(most)
        )
        return max(most, _USUAL_LENGTH) if states_none and most == seq_len else most

    def answer(self, kind: str, requests: list[Any]) -> list[Any]:
        prompts = (unpacked(ids, *pictures) for ids, _, *pictures in requests)
        rest = iter(request[1] for request in requests)
        if kind == "score":
            answers = []
            for contexts, pictures in decoded(prompts, self.writer.data):
                pairs = [*zip(contexts, rest, strict=False)]
                answers += self.scorer(self.module, pairs, pictures)
            return answers
        replies = []
        for reply in self.writer.complete(prompts, [Sampling(**each) for each in rest]):
            if reply.error:
                raise UserError(f"a task's request was refused: {reply.error}")
            replies.append([*reply.ids])
        return replies

    def answer_first(self, kind: str, requests: list[Any]) -> list[Any]:
        """The first request's answer for all of them, for a trial."""
        return self.answer(kind, requests[:1]) * len(requests)


class Tasks:
    """The tasks of an `eval` section, loaded. All processes call every method."""

    def __init__(self, config: EvalConfig) -> None:
        self._harness = together(lambda: Harness(config) if is_primary() else None)

    def evaluate(
        self,
        model: Candidate,
        *,
        is_trial: bool = False,
        is_brief: bool = False,
        samples: bool = False,
    ) -> Json:
        """lm-eval's results. The primary process alone has their `samples`.

        A trial makes and checks every request, and computes every metric from made-up answers.
        """
        answer = model.answer_first if is_trial else model.answer
        if not self._harness:
            message: Any
            while isinstance(message := from_primary(lambda: None), list):  # What `_lead` sends
                answer(*message)
            return message
        writer = model.writer
        run = partial(self._harness.evaluate, writer.tokenizer, writer.data, model.max_length)
        return _lead(lambda ask: run(ask, is_brief, samples), answer)


def _lead(evaluate: Callable[[Callable], Json], answer: Callable[..., list]) -> Json:
    """Broadcasts each list of requests, and last the results or the error."""
    is_answering = False

    def ask(kind: str, requests: list[Any]) -> list[Any]:
        nonlocal is_answering
        is_answering = True
        answers = answer(*from_primary(lambda: [kind, requests]))
        is_answering = False
        return answers

    try:
        results = evaluate(ask)
    except Exception as error:
        if not is_answering:  # Then the others wait for a message. Otherwise they fail too.
            from_primary(partial(_fail, error))
        raise
    from_primary(lambda: {key: value for key, value in results.items() if key != "samples"})
    return results


def _fail(error: Exception) -> None:
    raise error


def task_options(**options: object) -> EvalConfig:
    """The `eval` section that a command's or a call's options stand for."""
    try:
        if not EvalConfig.model_validate({"tasks": options["tasks"]}).tasks:
            raise UserError("name the tasks, as in hellaswag,gsm8k")
        return EvalConfig.model_validate(options)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Input ")
        raise UserError(f"{fault['loc'][0]} {cause}; found {fault['input']!r}") from None


def scorer_for(config: Config, mesh: Mesh) -> Scorer:
    """A saved model's scorer, with the back ends that training would choose."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        config = amend(config, train={"batch_size": shards("rows"), "microbatches": 1})
        if config.is_decoder:  # The mesh may not be the one for which the length was chosen.
            padding = -config.data.seq_len % (2 * shards("sequence") * shards("heads"))
            config = amend(config, data={"seq_len": config.data.seq_len + padding})
    check_layout(config, mesh)
    execution = check_layout(with_checked_backends(config, mesh), mesh).execution
    return Scorer(mesh, execution, config.data.seq_len)


def metrics_of(results: Json, task: str) -> Iterator[tuple[str, str, float | None]]:
    """Each of a task's numbers, after its metric and its filter, without the standard errors."""
    for key, value in results["results"][task].items():
        metric, _, filter_name = key.partition(",")
        if filter_name and not metric.endswith("_stderr") and isinstance(value, float | int | None):
            yield metric, filter_name, value
