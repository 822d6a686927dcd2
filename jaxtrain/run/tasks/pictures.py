"""The pictures of a task's requests, as JSON: only the primary process has the task's data."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import TypeAlias

from jaxtrain.core.picture_format import Grid
from jaxtrain.data.config import DataConfig
from jaxtrain.data.pictures.fetching import read_bytes
from jaxtrain.data.pictures.reference import PictureRef
from jaxtrain.run.prompt_encoding import Encoded, Measured

Packed: TypeAlias = tuple[str, str, str, Grid]
"""A picture's file in base64, its document, its name and its grid."""


def packed(picture: Measured, data: DataConfig) -> Packed:
    ref, grid = picture
    return b64encode(read_bytes(ref, data.read_options())).decode(), ref.where, ref.name, grid


def unpacked(
    ids: Sequence[int], pictures: Sequence[Packed] = (), starts: Sequence[int] = ()
) -> Encoded:
    refs = [
        (PictureRef(b64decode(file), where, name), grid) for file, where, name, grid in pictures
    ]
    return Encoded(ids, [Measured(ref, Grid(*grid)) for ref, grid in refs], starts)
