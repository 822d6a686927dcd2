"""The readers' options, and the types that all readers share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Literal

from jaxtrain.core.types import Json

Records = Iterator[tuple[str, object]]
"""Each record's location and value. A broken record's value is the `UserError` that says why."""

Note = Callable[[str, str], None]
"""Counts a record for the report: it takes the words that follow "3 examples", and a location."""

NO_TOWER = (
    "the model has no vision tower; use a vision-language model, or join a tower to this one with "
    "model.vision.pretrained"
)
_PICTURE_FIELDS = ("image_folder", "image_urls", "image_pixel_limit", "picture_refusal")


@dataclass(frozen=True)
class ReadOptions:
    """The `data` keys that the readers follow."""

    columns: Mapping[str, str] | None = None
    """Maps names of `COLUMNS` to the file's own."""
    encoding: str | None = None
    """The encoding of text, JSON and CSV files that are not UTF-8 and have no byte-order mark."""
    tsv_quotes: bool | None = None
    """Whether the cells of a TSV are quoted as in CSV. With None, each file must show it."""
    on_error: Literal["stop", "skip"] = "stop"
    blank_replies: Literal["skip", "train"] = "skip"
    ignore: tuple[str, ...] = ()
    """Keys of records and turns that are read as if they were absent."""
    image_folder: str | None = None
    image_urls: bool = False
    image_pixel_limit: int = 2**27
    picture_refusal: str | None = NO_TOWER
    """Why a picture is an error, with the fix, or None if the model takes pictures."""

    @property
    def text_key(self) -> Json:
        """What a token store's key has of these options. The fields' names are part of it."""
        return {name: value for name, value in asdict(self).items() if name not in _PICTURE_FIELDS}
