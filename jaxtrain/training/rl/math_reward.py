"""The reward `math`, which compares answers as mathematics, with math-verify.

math-verify reads LaTeX with a grammar, and gives SymPy's `eval` only digits and operators.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from jaxtrain.core.errors import UserError
from jaxtrain.training.rl.bundled_rewards import AnswerReward, after_thinking, marked_answer

_COMMANDS = re.compile(r"\\(text\w*|mathrm|mbox|begin|end|operatorname)\s*\{[^{}]*\}|\\[A-Za-z]+")
_PROSE = re.compile(r"[^\W\d_]{4}|[^\W\d_]{2} [^\W\d_]{2}|(?<!\\)(\$|\\[(\[])")
_SCIENTIFIC = re.compile(r"\\(times|cdot)\s*10\^.*")
_ARITHMETIC = re.compile(
    r"[\d)]\s*\^\s*[-({]*\d|[\d)}]\s*([-+*]|\\(times|cdot|div))\s*[-({]*(\d|\\frac)"
    r"|\\(sqrt|binom)|\d!"
)
_CACHED = 4096


class MathReward(AnswerReward):
    """1 if the final answer equals the reference, as 0.5 does 1/2."""

    def __init__(
        self, column: str | None = None, seconds: int = 5, *, data_columns: Sequence[str] = ()
    ) -> None:
        """`seconds` limits the reading of one answer, and one comparison."""
        super().__init__(column, data_columns=data_columns)
        if type(seconds) is not int or seconds < 1:
            raise UserError(f"its seconds must be a whole number from 1; found {seconds!r:.40}")
        try:
            import math_verify
        except ImportError as error:
            raise UserError(f"it needs math-verify; install jaxtrain[math] ({error})") from None
        self._library, self._seconds = math_verify, seconds
        # A group shares its reference, and a batch with a failure is scored again in parts.
        self._parsed = lru_cache(_CACHED)(self._parse)
        self._verdict = lru_cache(_CACHED)(self._verify)

    def compare(self, reply: str, references: list[str]) -> float | None:
        if not (usable := [each for each in references if self._parsed(each)]):
            return None
        verdicts = [self._verdict(reply, reference) for reference in usable]
        if None in verdicts and not any(verdicts):
            raise TimeoutError(f"math-verify could not check the answer in {self._seconds} s")
        return float(any(verdicts))

    def _verify(self, reply: str, reference: str) -> bool | None:
        if (answer := self._parsed(reply)) is None:
            return None
        verify, gold = self._library.verify, self._parsed(reference)
        if not answer or _is_unfinished(answer[1], gold[0]):
            return False
        verdict = self._limited(verify, gold[:1], answer[:1], timeout_seconds=self._seconds)
        return None if verdict is None else bool(verdict)

    def _parse(self, text: str) -> Any:
        """The text's answer as a value and as written, or nothing. None if that took too long."""
        marked = marked_answer(text := after_thinking(text))
        answer = text.strip() if marked is None else marked
        readings = [answer]
        if not _PROSE.search(_COMMANDS.sub(" ", answer)):
            # Outside its delimiters, only the 2 of 2\sqrt{3} would be read.
            readings.insert(0, rf"\boxed{{{answer}}}")
        elif marked:
            readings.append(rf"\boxed{{{answer}}}")
        for reading in readings:
            found = self._limited(self._library.parse, reading, parsing_timeout=self._seconds)
            if found is None or len(found) == 2:
                return found
        return []

    def _limited(self, function: Callable[..., Any], *args: object, **options: object) -> Any:
        """None for a timeout, which math-verify would count as wrong. Nonsense is wrong."""
        try:
            return function(*args, **options, raise_on_error=True)
        except self._library.errors.TimeoutException:
            return None
        except Exception:
            return []


def _is_unfinished(answer: str, reference: Any) -> bool:
    """Whether arithmetic is left to do where the reference is a number.

    math-verify would do it, so a model could score by repeating the question.
    """
    if not getattr(reference, "is_Number", False):
        return False
    result = _SCIENTIFIC.sub("", answer.rpartition("=")[2])
    is_quotient = reference.is_Integer and ("/" in result or "frac" in result)
    return bool(is_quotient or _ARITHMETIC.search(result))
