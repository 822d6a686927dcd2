"""The types of example that records become, whatever their file's format and column names."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from jaxtrain.core.picture_format import Grid
from jaxtrain.core.types import Json
from jaxtrain.data.pictures.reference import PictureRef

if TYPE_CHECKING:
    from jaxtrain.core.pictures import Picture

IGNORE_INDEX = -100
"""The label of a token that is not trained on, as in transformers."""
PICTURE = "\ufdd4"
"""What stands for each picture in text that takes no chat template. Unicode leaves it unused."""
BREAK = "\ufdd5"
"""What stands between two text parts of a chat with pictures, while its contents are text."""

Message: TypeAlias = Json
"""A chat message: `role` (system, user, assistant or tool) and `content` (text).

An assistant's may have `tool_calls`, each `{"type": "function", "function": {"name": text,
"arguments": mapping}}`, and `weight: 0` if it is not to be trained on. Other keys are passed on.
Reasoning that the file had in a column or in a part of the content is in `reasoning_content`.

The content of a turn with pictures, which is never an assistant's, is a list of parts:
`{"type": "image"}` and `{"type": "text", "text": text}`. In a chat with pictures, so is that of a
user's turn of several texts.
"""


class JsonText(str):
    """A tool's result that the file held as a JSON value, and not as a string."""


class Arguments(dict[str, Any]):
    """A call's arguments that the file held as JSON text."""

    text: str


class Document(NamedTuple):
    """Plain text for language modelling."""

    chunks: Iterable[str]
    """Read once, before the next example is asked for. So a document may be of any size."""


class Completion(NamedTuple):
    """A prompt and a completion in plain text, with no chat template."""

    prompt: str
    completion: str
    pictures: tuple[PictureRef, ...] = ()
    """One for each `PICTURE` in the two texts, in order."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Json] | None = None
    """Each `{"type": "function", "function": schema}`."""
    template_args: Json | None = None
    """The record's own variables for the chat template, such as `enable_thinking`."""
    pictures: tuple[PictureRef, ...] = ()
    """One for each image part of the messages, in order."""


class Preference(NamedTuple):
    """A preference pair: two conversations that start alike, and are compared where they differ.

    Or two completions of one prompt that is already formatted, and takes no chat template.
    """

    chosen: Conversation | Completion
    rejected: Conversation | Completion


class Tokens(NamedTuple):
    """A pre-tokenised example."""

    ids: np.ndarray
    labels: np.ndarray | None = None
    """As long as `ids` and unshifted, with `IGNORE_INDEX` where there is no target."""


class Labelled(NamedTuple):
    """An example of unpaired preference data: a reply to imitate, or one to avoid."""

    example: Completion | Conversation | Tokens
    is_desirable: bool


Example = Document | Completion | Conversation | Preference | Tokens | Labelled


def pictures_in(example: object) -> tuple[PictureRef, ...]:
    """The pictures of an example or a prompt. Of a pair, each side's in turn."""
    if isinstance(example, Labelled):
        return pictures_in(example.example)
    if isinstance(example, Preference):
        return example.chosen.pictures + example.rejected.pictures
    return example.pictures if isinstance(example, Completion | Conversation) else ()


def text_of(content: str | list[Json], picture: str = "") -> str:
    """A turn's content as text, with `picture` where each picture stands."""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", picture) for part in content)


class PromptPicture(NamedTuple):
    """A prompt's picture, which is not decoded until it is needed."""

    start: int
    """The index of its first token."""
    grid: Grid
    read: Callable[[], "Picture"]
    ref: Callable[[], PictureRef] | None = None
    """Finds its file, unless it was taken from a batch."""
    size: tuple[int, int] = (0, 0)
    """Its height and its width before it is resized."""


class Problem(NamedTuple):
    """A prompt for the model to answer, with the rest of its record for the rewards."""

    where: str
    prompt: str | Conversation
    """Plain text takes no chat template."""
    ids: list[int]
    """The prompt's tokens, up to where the model's answer begins."""
    columns: Json
    pictures: tuple[PromptPicture, ...] = ()
    """One for each image part of the prompt, or each `PICTURE` in it."""
    picture_columns: tuple[str, ...] = ()
    """The columns whose value is the index of one of those, or a list of such."""


class LocatedExample(NamedTuple):
    where: str
    """For error messages: "train.jsonl, line 3" or "train.parquet, row 7"."""
    example: Example
