"""Reads the labels of unpaired preference data, which mark a reply as desirable or not."""

from typing import TypeVar

from jaxtrain.core.errors import UserError
from jaxtrain.data.example_types import Conversation
from jaxtrain.data.readers.loss_flags import kto_label

T = TypeVar("T")

_EXPECTED = "true or false, 1 or 0, 1 or -1, yes or no, good or bad"


class AmbiguousLabel(UserError):
    """A label may be a rating, or a third class, so that the file's others are in doubt too."""


class Labels:
    """Reads the labels of one file."""

    def __init__(self) -> None:
        self._numbers: set[str] = set()

    def read(self, key: str | None, value: object) -> bool:
        """Whether the reply is desirable. `key` is the label's in the record, if it has one."""
        text = str(value).strip().removesuffix(".0")
        if key is None or value is None or not text:
            raise UserError(
                "train.objective=kto needs each reply's label, and this record has none; add a "
                f'"label" of {_EXPECTED}, or name its column in data.columns.label'
            )
        if (verdict := kto_label(value)) is None:
            raise AmbiguousLabel(
                f'"{key}" is {value!r:.40}, which does not say whether the reply is desirable; '
                f"write {_EXPECTED}. A rating needs a threshold of your choice"
            )
        self._numbers |= {text} & {"0", "-1"}
        if len(self._numbers) == 2:
            raise AmbiguousLabel(
                f'"{key}" is 0 in some records and -1 in others, so one of them may mean neutral '
                "or unlabelled; remove those records, or mark all undesirable replies alike"
            )
        return verdict


def class_label(value: T, names: object) -> T | str:
    """A `ClassLabel`'s name where its number says the opposite, as in `["good", "bad"]`."""
    if type(value) is not int or not isinstance(names, list) or value not in (0, 1):
        return value
    return str(names[value]) if [*map(kto_label, names)] == [True, False] else value


def with_last_reply_alone(example: T) -> T | Conversation:
    """The example with no loss on the replies before the last question, which a label is not of."""
    if not isinstance(example, Conversation):
        return example
    roles = [turn["role"] for turn in example.messages]
    asked = [i for i, role in enumerate(roles) if role == "user" and "assistant" in roles[i:]]
    turns = [
        turn | {"weight": 0} if roles[i] == "assistant" and i < max(asked, default=0) else turn
        for i, turn in enumerate(example.messages)
    ]
    return example._replace(messages=turns)
