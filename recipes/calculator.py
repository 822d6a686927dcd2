"""An environment for GRPO: the model answers a question, and may call a calculator on the way.

Set `grpo.environment=recipes/calculator.py:Calculator`, on records with a numeric `answer`.
"""

import operator
import re
from typing import Any

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
CALCULATE = {
    "name": "calculate",
    "description": "Gives a + b, a - b, a * b or a / b.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "number"}, "op": {"type": "string"}, "b": {"type": "number"}},
        "required": ["a", "op", "b"],
    },
}


def calculate(a: float, op: str, b: float) -> str:
    try:
        return f"{OPERATORS[op](a, b):.12g}"
    except (KeyError, ArithmeticError):  # The model's mistake is an observation, and no failure.
        return f"Error: that cannot be calculated. The operators are {' '.join(OPERATORS)}."


class Calculator:
    def reset(self, answer: float | str) -> None:
        self.answer, self.tools = float(answer), [CALCULATE]

    def step(self, message: dict[str, Any]) -> tuple[list[str] | None, float | None, bool]:
        if calls := message.get("tool_calls"):
            return [calculate(**call["function"]["arguments"]) for call in calls], None, False
        numbers = re.findall(r"-?\d+(?:\.\d+)?", message["content"].replace(",", ""))
        return None, float(bool(numbers) and float(numbers[-1]) == self.answer), True
