"""The `eval` and `sample` sections: how a run is judged while it trains."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from jaxtrain.core.section import Count, Natural, Section, Several, Text
from jaxtrain.models.generation.config import Sampling


def _at_commas(names: object) -> object:
    return [*filter(None, map(str.strip, names.split(",")))] if isinstance(names, str) else names


class EvalConfig(Section):
    every: Count | None = 1000
    """Steps between evaluations on held-out data; null for the last step alone."""
    at_start: bool = False
    """Whether to evaluate before the first step too, as step 0."""
    max_rows: Count | None = None
    """Evaluates on only this many sequences or examples, from the start of the data."""
    tasks: Annotated[Several[Text], BeforeValidator(_at_commas)] = ()
    """lm-eval's [tasks](evaluation.md#during-a-run) to score, such as `hellaswag,gsm8k`."""
    tasks_every: Count | None = None
    """Steps between scores of the tasks. By default `every`."""
    include_path: Text | None = None
    """A folder of your own tasks' YAML files, whose Python is run."""
    limit: Count | None = None
    """Scores only this many documents of each task."""
    num_fewshot: Natural | None = None
    """The solved examples before each question. By default the task's own number."""
    chat: bool = False
    """Whether the tasks' prompts are put in the chat template."""
    confirm_run_unsafe_code: bool = False
    """Allows a task that runs the code that the model writes."""

    @model_validator(mode="after")
    def _options_need_tasks(self) -> Self:
        keys = ("tasks_every", "include_path", "limit", "num_fewshot", "chat")
        if not self.tasks and (key := self.first_set(*keys, "confirm_run_unsafe_code")):
            raise ValueError(
                f"eval.{key} has no effect without eval.tasks; name some, or remove it"
            )
        return self


class SampleConfig(Sampling):
    prompt: Text | None = None
    """What the model continues when the run has ended, and every `every` steps."""
    prompts: Several[Text] = ()
    """Further prompts, as a list."""
    images: Several[Text] = ()
    """The paths of pictures that go with each prompt."""
    every: Count | None = None
    """Steps between [samples](evaluation.md#samples); null for the last step alone."""
    chat: bool = False
    """Whether a prompt is a user's turn, to be put in the chat template."""

    @model_validator(mode="after")
    def _has_prompt(self) -> Self:
        if not self.texts:
            raise ValueError("needs sample.prompt or sample.prompts; give one, or set sample=null")
        return self

    @property
    def texts(self) -> tuple[str, ...]:
        """All the prompts."""
        return (self.prompt, *self.prompts) if self.prompt else self.prompts
