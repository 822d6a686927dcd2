"""A store's verified pictures: their sizes, their grids for a model, and their pixels."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import explain_os_errors
from jaxtrain.core.picture_format import Grid, PictureFormat
from jaxtrain.core.pictures import Picture
from jaxtrain.data.cache import cached_arrays
from jaxtrain.data.example_types import PromptPicture
from jaxtrain.data.pictures.reference import PictureRef
from jaxtrain.data.readers import ReadOptions
from jaxtrain.data.store.picture_list import URL, PictureList
from jaxtrain.data.store.verifying import BLOCK_PICTURES, content_hash, decoding_threads, verified
from jaxtrain.data.tokenization.encoder import LOCATIONS_KEPT

_SKIPPED = "were skipped, since a picture of theirs cannot be used"


class PictureTable(PictureList):
    """The list of a store's folder, with what its pictures' files hold now."""

    def __init__(
        self, folder: Path, files: list[Path], options: ReadOptions, form: PictureFormat
    ) -> None:
        super().__init__(folder, files)
        self.form, self._options, sources = form, options, [folder / "store.json"]
        self._blocks = verified(PictureList(folder, files), options, sources)
        key = [folder.name, [block.folder.name for block in self._blocks], form]
        arrays = cached_arrays("grids", key, self._compute, sources)
        self.sizes, self.grids = np.asarray(arrays["sizes"]), np.asarray(arrays["grids"])
        """`[pictures, 2]`, in pixels and in patches. A broken picture's grid is zeros."""
        self.hashes = np.asarray(arrays["hashes"])
        """A hash of each picture's file."""
        self.broken = np.asarray(arrays["broken"])
        """The entries that have a broken picture, which `data.on_error=skip` leaves out."""
        self.digest: str = arrays["digest"].tobytes().hex()
        """A hash of what each entry shows, wherever the files are."""

    def notes(self, sides: int = 1) -> dict[str, tuple[int, list[str]]]:
        """The count of broken examples of so many entries, with the first errors."""
        if not len(self.broken):
            return {}
        first = np.flatnonzero(self.grids[:, 0] == 0)[:LOCATIONS_KEPT]
        count = len(np.unique(self.broken // sides))
        return {_SKIPPED: (count, [self._fault(number) for number in first.tolist()])}

    def grid(self, number: int) -> Grid:
        return Grid(*self.grids[number].tolist())

    def ref(self, number: int) -> PictureRef:
        """A picture. One that was fetched has its bytes."""
        ref = super().ref(number)
        if self.kinds[number] != URL:
            return ref
        block, index = divmod(number, BLOCK_PICTURES)
        with explain_os_errors("read a fetched picture from the cache"):
            return ref._replace(source=self._blocks[block].fetched(index))

    def picture(self, number: int) -> Picture:
        """A picture's patches. Refuses a file that is no longer what was verified."""
        # Pillow is slow to import, and text has no need of it.
        from jaxtrain.data.pictures.decoding import decode
        from jaxtrain.data.pictures.fetching import read_bytes
        from jaxtrain.data.pictures.preprocessing import preprocess

        content = read_bytes(ref := self.ref(number), self._options)
        if content_hash(content) != int(self.hashes[number]):
            raise ref.error(
                "has changed since the data was prepared; put the old one back to go on, or start "
                "a new run"
            )
        return preprocess(decode(ref._replace(source=content), self._options), self.form)

    def standing(self, number: int, start: int) -> PromptPicture:
        """A picture whose first token is at `start`. Nothing is read yet."""
        height, width = self.sizes[number].tolist()
        read, ref = partial(self.picture, number), partial(self.ref, number)
        return PromptPicture(start, self.grid(number), read, ref, (height, width))

    def _compute(self) -> dict[str, np.ndarray]:
        facts = np.concatenate([np.array(block.facts()) for block in self._blocks])
        sizes, hashes = facts["size"], facts["hash"]
        as_one = sizes[:, 0].astype(np.int64) << 32 | sizes[:, 1]
        _, firsts, alike = np.unique(as_one, return_index=True, return_inverse=True)
        grids = np.zeros((len(firsts), 2), np.int32)
        for at in np.argsort(firsts):  # An error names the earliest.
            try:
                grids[at] = self._grid_of(firsts[at], sizes) if as_one[firsts[at]] else 0
            except UserError:
                if self._options.on_error == "stop":
                    raise
        grids = grids[alike]
        faulty = np.flatnonzero(grids[self.uses, 0] == 0)
        digest = hashlib.sha256()
        for values in (self.ends, hashes[self.uses], grids[self.uses]):
            digest.update(values.data)
        return {
            **{"sizes": sizes, "grids": grids, "hashes": hashes},
            "broken": np.unique(np.searchsorted(self.ends, faulty, "right") - 1),
            "digest": np.frombuffer(digest.digest(), np.uint8),
        }

    def _grid_of(self, number: int, sizes: np.ndarray) -> Grid:
        from jaxtrain.data.pictures.preprocessing import grid_of

        return grid_of(super().ref(number), tuple(sizes[number].tolist()), self.form)

    def _fault(self, number: int) -> str:
        block, index = divmod(number, BLOCK_PICTURES)
        if fault := self._blocks[block].faults.get(str(index)):
            return super().ref(number).where + fault
        try:
            self._grid_of(number, self.sizes)
        except UserError as error:
            return str(error)
        raise AssertionError("a picture with no grid has a fault")


def read_pictures(wanted: Sequence[tuple[PictureTable, int]]) -> list[Picture]:
    """The patches of some tables' pictures, each decoded once, on threads."""
    distinct = [*dict.fromkeys(wanted)]
    with ThreadPoolExecutor(decoding_threads()) as pool:
        read = pool.map(lambda each: each[0].picture(each[1]), distinct)
        pictures = dict(zip(distinct, read, strict=True))
    return [pictures[each] for each in wanted]
