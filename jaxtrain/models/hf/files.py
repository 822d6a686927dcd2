"""A published model's safetensors files, and the tensors in them."""

import json
import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
"""The dtypes that a weight may have without scales, by their names in a file."""
_DTYPES = {
    **FLOATS,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"F64": "float64", "BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"},
}


class Stored(NamedTuple):
    """One tensor in a file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int
    is_swapped: bool = False
    """Whether the file has the last two axes of `shape` the other way round."""

    def swapped(self) -> "Stored":
        """The stack of this one's matrices, each transposed."""
        *stack, rows, columns = self.shape
        return self._replace(shape=(*stack, columns, rows), is_swapped=not self.is_swapped)

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        """Reads these rows of the first axis, and no other bytes."""
        if self.is_swapped:
            return self.swapped().read(rows).mT
        if self.dtype not in _DTYPES:
            raise UserError(f"{self.file}: {self.name} is {self.dtype}, which is not supported")
        (length, *rest), dtype = self.shape or (1,), jnp.dtype(_DTYPES[self.dtype])
        (start, stop, _), stride = rows.indices(length), math.prod(rest) * dtype.itemsize
        try:
            # Not mapped, or the pages would stay in this process's memory.
            where = {"count": (stop - start) * stride, "offset": self.offset + start * stride}
            values = np.fromfile(self.file, np.uint8, **where).view(dtype)  # type: ignore[call-overload]
            return values.reshape((stop - start, *rest) if self.shape else ())
        except (OSError, ValueError) as error:
            raise _not_whole(self.file, error) from None


def tensors_in(path: Path) -> dict[str, Stored]:
    """The tensors of one file, from its header alone."""
    try:
        # The library checks the header against the file. It cannot give NumPy 8-bit floats.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise _not_whole(path, error) from None
    return {
        name: Stored(path, name, (*each["shape"],), each["dtype"], start + each["data_offsets"][0])
        for name, each in header.items()
        if name != "__metadata__"
    }


def weight_files(model: Repository) -> list[Path]:
    """The model's safetensors on this host, downloaded if need be."""
    files = []
    for name in file_names(model):
        if not (path := model.find(name)):
            raise UserError(f"{name} of {model.name} was deleted just now; put it back")
        files.append(path)
    return files


def file_names(model: Repository) -> list[str]:
    """As in transformers, a single file comes before an index."""
    if model.has(SINGLE, if_cached=True):
        return [SINGLE]
    for name in (names := sorted({*_weight_map(model).values()})):
        if Path(name).name != name or not model.has(name):
            raise UserError(f"{INDEX} of {model.name} names {name}, which is not beside it")
    return names


def tensor_names(model: Repository) -> set[str] | None:
    """The names of the model's tensors, or None if its weights are missing or out of reach.

    From the hub, only an index or a file's header is fetched.
    """
    with suppress(UserError):
        if model.is_on_hub and model.has(INDEX, if_cached=True):
            return {*_weight_map(model)}
        if model.is_on_hub and (names := _names_on_hub(model.id, model.revision)):
            return names
        path = model.find(SINGLE, if_cached=True)
        return {*(tensors_in(path) if path else _weight_map(model))}
    return None


@cache
def _names_on_hub(name: str, revision: str | None) -> set[str] | None:
    """From the header of the single file, unless that is cached. A failure is not tried again."""
    with suppress(Exception):  # The client passes on those of its HTTP library too.
        if not huggingface_hub.try_to_load_from_cache(name, SINGLE, revision=revision):
            found = huggingface_hub.parse_safetensors_file_metadata(name, SINGLE, revision=revision)
            return {*found.tensors}
    return None


def _weight_map(model: Repository) -> dict[str, str]:
    if (index := model.read_json(INDEX)) is None:
        raise UserError(
            f"{model.name} has neither {SINGLE} nor {INDEX}; weights in a pickle, such as "
            "pytorch_model.bin, are never read, so save them as safetensors"
        )
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(n, str) for n in places.values()):
        raise UserError(f"{INDEX} of {model.name} has no weight_map from tensors to files")
    return places


def _not_whole(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path} is not a whole safetensors file ({error}); download it again, with Git LFS "
        "if it came from a clone"
    )
