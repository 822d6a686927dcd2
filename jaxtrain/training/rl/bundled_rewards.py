"""The rewards `exact_match` and `format`, and how a bundled reward reads answers."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from jaxtrain.core.errors import UserError, either
from jaxtrain.data.example_types import Message

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "completion", "target")
"""Where the reference is looked for, in this order."""

Completions = Sequence[str | list[Message]]

_THINKING = r"<think>(?:(?!</?think>).)*</think>(?!.*</?think>).*\S.*"
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


class AnswerReward:
    """A reward that compares a completion's final answer with a column of the data."""

    def __init__(self, column: str | None = None, *, data_columns: Sequence[str] = ()) -> None:
        wanted = [column] if column else ANSWER_COLUMNS
        self._columns = [name for name in wanted if name in data_columns]
        if not self._columns:
            raise UserError(
                f"it needs the column {either(wanted)}, and the data's columns beside the prompt "
                f"are {sorted(data_columns)}; name the right one with args: {{column: NAME}}"
            )

    def __call__(self, completions: Completions, **columns: Any) -> list[float | None]:
        """1 or 0 for each completion, and None where the record has no usable reference."""
        rows = zip(*(columns[name] for name in self._columns), strict=True)
        references = [_references(row) for row in rows]
        scores = [*map(self.compare, map(reply_of, completions), references)]
        if log_metric := columns.get("log_metric"):
            for score in scores:
                log_metric("no_reference", score is None)
        return scores

    def compare(self, reply: str, references: list[str]) -> float | None:
        raise NotImplementedError


class ExactMatch(AnswerReward):
    """1 if the final answer is the reference's, but for the space around them."""

    def __init__(
        self,
        column: str | None = None,
        ignore_case: bool = False,
        *,
        data_columns: Sequence[str] = (),
    ) -> None:
        super().__init__(column, data_columns=data_columns)
        self._fold = str.casefold if ignore_case else str

    def compare(self, reply: str, references: list[str]) -> float | None:
        wanted = {self._fold(answer) for answer in map(final_answer, references) if answer}
        return float(self._fold(final_answer(reply)) in wanted) if wanted else None


class Format:
    """1 if all of the reply matches `pattern`: by default one `<think>` block, then an answer."""

    def __init__(self, pattern: str = _THINKING) -> None:
        try:
            self._pattern = re.compile(pattern, re.DOTALL)
        except (re.error, TypeError) as error:
            raise UserError(f"its pattern is no regular expression: {error}") from None

    def __call__(self, completions: Completions) -> list[float]:
        return [float(bool(self._pattern.fullmatch(reply_of(c).strip()))) for c in completions]


def reply_of(completion: str | list[Message]) -> str:
    """The text of a completion, or of the model's last message in it."""
    if isinstance(completion, str):
        return completion
    last = next((m for m in reversed(completion) if m.get("role") == "assistant"), {})
    thought = f"<think>{last['reasoning_content']}</think>" if last.get("reasoning_content") else ""
    return thought + (last.get("content") or "")


def after_thinking(text: str) -> str:
    """What follows the reasoning. Reasoning that never ends has no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def marked_answer(text: str) -> str | None:
    r"""What is in the last `<answer>` tags or `\boxed{}`, or follows GSM8K's last `####`."""
    if tagged := _TAGGED.findall(text):
        return marked_answer(tagged[-1]) or tagged[-1].strip()
    if (boxed := _last_boxed(text)) is not None:
        return boxed.strip()
    return text.rpartition("####")[2].strip().partition("\n")[0].strip() if "####" in text else None


def final_answer(text: str) -> str:
    """The marked answer or, where there is none, all that follows the reasoning."""
    answer = marked_answer(text := after_thinking(text))
    return text.strip() if answer is None else answer


def _last_boxed(text: str) -> str | None:
    for inside in reversed(text.split("\\boxed{")[1:]):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", inside):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                return inside[: brace.start()]
    return None


def _references(values: Iterable[Any]) -> list[str]:
    """The first column's value that the record has. A list holds several right answers."""
    value = next((each for each in values if each not in (None, "", [])), [])
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [reply_of(value)]
    answers = value if isinstance(value, list) else [value]
    whole = [int(x) if isinstance(x, float) and x.is_integer() else x for x in answers]
    return [str(answer) for answer in whole if answer is not None]
