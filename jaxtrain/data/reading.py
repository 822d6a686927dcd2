"""What each objective reads of the data."""

from typing import NamedTuple


class Reading(NamedTuple):
    """How records become tokens. Objectives with the same `store` share their token stores."""

    store: str
    """The name in a token store's key."""
    takes_documents: bool = False
    """Whether plain text is enough, and token ids without labels are read as documents."""
    trains_prompts: bool = False
    sides: int = 1
    """An example's segments: 2 for a pair, which stays together in one sequence."""
    inputs_last_token: bool = False
    """Whether an example's last token has a position too, and is not just a target."""
    takes_labels: bool = False
    """Whether each reply is desirable or undesirable. A pair gives one of each."""
    refuses_margin: bool = False
    """Whether a pair's `margin` is refused, since other trainers make it part of this loss."""


REPLIES = Reading("sft")
_PAIRS = Reading("dpo", sides=2)
_READINGS = {
    "lm": Reading("lm", takes_documents=True, trains_prompts=True),
    "kto": Reading("kto", takes_labels=True),
    "distill": Reading("distill", takes_documents=True),
    **dict.fromkeys(("dpo", "orpo", "simpo"), _PAIRS),
    "reward": Reading("reward", sides=2, inputs_last_token=True, refuses_margin=True),
}


def reading_of(objective: str) -> Reading:
    """How a built-in objective reads its data. One that is not listed trains on replies."""
    return _READINGS.get(objective, REPLIES)
