"""The rewards `exact_match` and `format`, and how a bundled reward reads answers."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from jaxtrain.core.errors import UserError, either
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import Message

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "completion", "output", "target")
"""Where the reference is looked for, in this order."""

Completions = Sequence[str | list[Message]]

_THINKING = r"<think>(?:(?!</?think>).)*</think>(?!.*</?think>).*\S.*"
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# A number is an answer of GSM8K's form whatever words follow it, but 2x and 2 + 3 are not 2.
_HASHED = re.compile(
    r"####\s*(\$?-?\d+(?:,\d{3})*(?:\.\d+)?)(?=[.,;!]?[ \t]*(?:$|[^\W\d_]{2})|[.,;!] +[^\W\d_])",
    re.MULTILINE,
)
_HEADING = re.compile(r"^#### \d\. +\S.*", re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${}]+))")
_BETWEEN_BOXES = re.compile(r"[\s$]*(?:\\\))?\s*(?:,|,? ?(?:and|or))\s*(?:\\\()?[\s$]*")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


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
        scores = [*map(self.compare, _replies(completions, columns), references)]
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

    def __call__(self, completions: Completions, **columns: Any) -> list[float]:
        replies = _replies(completions, columns)
        return [float(bool(self._pattern.fullmatch(reply.strip()))) for reply in replies]


def _replies(completions: Completions, columns: Json) -> list[str]:
    """The replies, each with the `<think>` that a chat template has written for the model."""
    are_begun = columns.get("begins_thinking") or [False] * len(completions)
    return [*map(_reply, completions, are_begun)]


def _reply(completion: str | list[Message], begins_thinking: bool = False) -> str:
    """The text of a completion, or of the model's last message in it."""
    start = "<think>" if begins_thinking else ""
    if isinstance(completion, str):
        return start + completion
    last = next((m for m in reversed(completion) if m.get("role") == "assistant"), {})
    if (thought := last.get("reasoning_content")) is not None:
        start = f"<think>{thought}</think>"
    return start + (last.get("content") or "")


def after_thinking(text: str) -> str:
    """What follows the reasoning. Reasoning that never ends has no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def marked_answer(text: str) -> str | None:
    r"""What is in the last `<answer>` tags or `\boxed{}`, or follows GSM8K's last `####`."""
    if tagged := _TAGGED.findall(text):
        return marked_answer(tagged[-1]) or tagged[-1].strip()
    if boxed := _last_boxed(text):
        return boxed
    _, hashes, rest = text.rpartition("####")
    if hashes and "\n" not in rest.strip():  # Before the last line, it may begin a heading.
        return number[1] if (number := _HASHED.match(hashes + rest)) else rest.strip()
    return next(reversed(_HASHED.findall(_HEADING.sub("", text))), None)


def final_answer(text: str) -> str:
    """The marked answer or, where there is none, all that follows the reasoning."""
    marked = marked_answer(text := after_thinking(text))
    answer = text.strip() if marked is None else marked
    return answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer


def _last_boxed(text: str) -> str:
    r"""The last box's content. Those of a list, as in `\boxed{1} or \boxed{2}`, are one answer."""
    answers, following = list[str](), len(text)
    for box in reversed([*_BOX.finditer(text)]):
        inside, after = _unboxed(box, text[box.end() : following])
        if answers and not _BETWEEN_BOXES.fullmatch(after):
            break
        answers[:0], following = [inside] if inside else [], box.start()
    return ", ".join(dict.fromkeys(answers))


def _unboxed(box: re.Match[str], rest: str) -> tuple[str, str]:
    r"""A box's content and what follows it. Some of MATH's have no braces, as in `\boxed 2`."""
    if box[1]:
        return box[1], rest
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip(), rest[brace.end() :]
    return "", ""


def _references(values: Iterable[Any]) -> list[str]:
    """The first column's value that the record has. A list holds several right answers."""
    value: Any = next((each for each in values if each not in (None, "", [])), [])
    answers = [x for x in (value if isinstance(value, list) else [value]) if x is not None]
    if answers and all(isinstance(x, dict) and "role" in x for x in answers):
        return [_reply(answers)]
    if any(isinstance(x, dict | list) for x in answers):
        raise UserError(
            f"the reference is {value!r:.100}; expected text, a number or a list of those. Name "
            "another column with args: {column: NAME}"
        )
    # Python's 1e-05 and 4.0 are not how an answer is written.
    return [f"{Decimal(str(x)).normalize():f}" if isinstance(x, float) else str(x) for x in answers]
