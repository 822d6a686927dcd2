"""Labelled images: a folder with a subfolder for each class, or IDX files."""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxtrain.core.errors import UserError, either
from jaxtrain.core.files import expand, explain_os_errors
from jaxtrain.core.object_stores import is_url
from jaxtrain.data.cache import FileSnapshot, hash_of
from jaxtrain.data.config import DataConfig
from jaxtrain.data.discovery import remote
from jaxtrain.data.discovery.split_names import TEST, TRAIN, VALIDATION, split_of_name
from jaxtrain.data.pictures.decoding import decode
from jaxtrain.data.pictures.reference import PictureRef
from jaxtrain.data.readers import idx

log = logging.getLogger(__name__)

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp"),
    *(".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
_OTHER_PICTURES = (
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".jpe", ".pbm", ".pnm", ".tga"),
    *(".svg", ".psd", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".exr", ".npy"),
)
_SPLITS = {"data.train": ("train",), "data.eval": ("t10k", "test", "val")}
_PRELOAD_BYTES = 2**28
"""A folder of no more bytes, on disk and decoded, is read once, before the run starts."""

ImageShape = tuple[int, int, int]


@dataclass(frozen=True)
class Images:
    """A source of `{"image": uint8 [batch, height, width, channels], "label": int32 [batch]}`."""

    classes: list[str]
    """Each label's name."""
    shape: ImageShape
    digest: str
    legacy_digest: str
    """The digest under version 1 of the data rules, which hashed files' names and sizes."""
    _labels: np.ndarray
    _pixels: Callable[[np.ndarray], np.ndarray]

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {"image": self._pixels(indices), "label": self._labels[indices]}


def open_images(config: DataConfig, is_legacy_run: bool = False) -> tuple[Images, Images | None]:
    """The images of `data.train`, and those of `data.eval` with the same shape and classes.

    With `is_legacy_run` they are found as under version 1 of the data rules.
    """
    local = cache(_local)  # A large folder in a store takes minutes to list.
    read = partial(_open, config=config, is_legacy_run=is_legacy_run, local=local)
    train = read("data.train", config.train, None)
    if config.eval:
        return train, read("data.eval", config.eval, train)
    if isinstance(config.train, str) and config.eval_fraction is None and not is_legacy_run:
        with explain_os_errors("read data.train", UserError):
            splits = _split_folders(local(expand(config.train, "data.train")))
        if VALIDATION in splits or TEST in splits:
            return train, read("data.eval", config.train, train)
    return train, None


def _local(place: str) -> Path:
    """The file or the folder `place`, fetched if it is in an object store."""
    if not is_url(place):
        return Path(place)
    if path := remote.fetch_file(place, idx.label_names) or remote.fetch_folder(place, _is_read):
        return path
    raise UserError(f"there is no file or folder of images at {place}")


def _is_read(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) or "idx" in name.lower()


def _split_folders(root: Path) -> dict[str, Path]:
    """The subfolders for training, validation and testing, if they hold the classes' folders."""
    folders = [path for path in _entries(root) if path.is_dir()] if root.is_dir() else []
    splits = {split: path for path in folders if (split := split_of_name(path.name))}
    # A folder of pictures of trains has no folders in it.
    has_classes = TRAIN in splits and any(path.is_dir() for path in _entries(splits[TRAIN]))
    return splits if has_classes and (len(splits) > 1 or len(folders) == 1) else {}


def _entries(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def _open(
    key: str,
    given: object,
    train: Images | None,
    config: DataConfig,
    is_legacy_run: bool,
    local: Callable[[str], Path],
) -> Images:
    names = given if isinstance(given, list) else [given]
    if not (1 <= len(names) <= 2 and all(isinstance(name, str) for name in names)):
        raise UserError(f"set {key} to a folder of images, an IDX file, or [IMAGES, LABELS]")
    paths = [local(expand(str(name), key)) for name in names]
    with explain_os_errors(f"read {key}", UserError):
        if names[1:] or not paths[0].is_dir():
            return _from_idx(paths, config, train)
        folder, splits = paths[0], {} if is_legacy_run else _split_folders(paths[0])
        if splits:
            folder = splits.get(VALIDATION, splits.get(TEST, folder)) if train else splits[TRAIN]
            log.info("%s: of the splits in %s, this is %s", key, paths[0], folder.name)
        entries = _entries(folder)
        if pairs := [p for p in entries if idx.IMAGES.search(p.name) and p.is_file()]:
            return _from_idx([_of_split(key, pairs)], config, train)
        return _from_folders(f"{key}={folder}", entries, config, train, is_legacy_run)


def _of_split(key: str, files: list[Path]) -> Path:
    own = [p for p in files if any(word in p.name.lower() for word in _SPLITS[key])]
    is_unnamed = not any(w in p.name.lower() for p in files for ws in _SPLITS.values() for w in ws)
    own = files if is_unnamed and key == "data.train" else own
    if len({p.name.removesuffix(".gz") for p in own}) != 1:
        raise UserError(f"{key}: name one of the IDX files, {either(files)}")
    return own[0]


def _from_idx(paths: list[Path], config: DataConfig, train: Images | None) -> Images:
    arrays = [*map(idx.read_idx, paths)]
    if arrays[0].ndim > 1 and not paths[1:]:
        arrays.append(idx.read_idx(idx.labels_beside(paths[0])))
    labels, pixels = min(arrays, key=np.ndim), max(arrays, key=np.ndim)
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.shape[3:] not in ((1,), (3,)) or labels.shape != pixels.shape[:1]:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise UserError(f"{paths[0]}: expected images, and a label for each; found {shapes}")
    numbers = map(str, range(int(labels.max()) + 1))
    classes = train.classes if train else [*(config.classes or numbers)]
    if labels.max() >= len(classes):
        whose = "data.train has" if train else "data.classes names"
        raise UserError(f"{paths[0]} has the label {labels.max()}, and {whose} only {len(classes)}")
    shape = train.shape if train else _shape(config, *pixels.shape[1:])
    if shape != pixels.shape[1:]:
        planes = pixels.squeeze(3) if pixels.shape[3] == 1 else pixels
        images = (_on_black(Image.fromarray(plane), shape[2]) for plane in planes)
        pixels = np.stack([_resize_and_crop(image, shape) for image in images])
    content = hashlib.sha256(pixels.tobytes() + labels.tobytes()).hexdigest()
    digest = hash_of([content, classes])
    return Images(classes, shape, digest, digest, labels.astype(np.int32), pixels.__getitem__)


def _from_folders(
    where: str, entries: list[Path], config: DataConfig, train: Images | None, is_legacy_run: bool
) -> Images:
    if config.classes and not train:
        raise UserError("data.classes names an IDX file's labels; a folder's are its subfolders")
    inside = {folder.name: _files_in(folder) for folder in entries if folder.is_dir()}
    found = {
        name: [p for p in own if p.suffix.lower() in _SUFFIXES] for name, own in inside.items()
    }
    found = {name: own for name, own in found.items() if own}
    if not (files := [path for own in found.values() for path in own]):
        raise UserError(
            f"{where} has no IDX file, and no subfolder of images; give each class its own"
        )
    left = sorted({*filter(Path.is_file, entries)}.union(*inside.values()) - {*files})
    lost = [path for path in left if path.suffix.lower() in (*_SUFFIXES, *_OTHER_PICTURES)]
    if lost and not is_legacy_run:
        raise UserError(
            f"{where} has {len(lost):,} picture(s) that are in no class's folder, or are not "
            f"{either(_FORMATS)}, such as {lost[0]}; move or convert them"
        )
    if left:
        log.info("%s: leaving out %d other file(s), such as %s", where, len(left), left[0])
    classes = train.classes if train else [*found]
    if unknown := [name for name in found if name not in classes]:
        raise UserError(f"{where} has the class {unknown[0]}, which data.train lacks")
    labels = np.repeat([classes.index(name) for name in found], [*map(len, found.values())])
    shape = train.shape if train else _shape(config, *_read(files[0], 3, config).size[::-1], 3)
    sizes = [path.stat().st_size for path in files]
    pixels = partial(_read_many, files, shape, config)
    facts = [shape, classes, labels.tolist()]
    digest = hash_of([*facts, FileSnapshot(files).hash()])
    legacy_digest = hash_of([*facts, [path.name for path in files], sizes])
    if max(sum(sizes), len(files) * math.prod(shape)) <= _PRELOAD_BYTES:
        pixels = pixels(np.arange(len(files))).__getitem__  # type: ignore[assignment]
    return Images(classes, shape, digest, legacy_digest, labels.astype(np.int32), pixels)


def _files_in(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files = []
    for root, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _shape(config: DataConfig, height: int, width: int, channels: int) -> ImageShape:
    return config.image_size or height, config.image_size or width, config.channels or channels


def _read_many(
    files: Sequence[Path], shape: ImageShape, config: DataConfig, indices: np.ndarray
) -> np.ndarray:
    def read(at: int) -> np.ndarray:
        return _resize_and_crop(_read(files[at], shape[2], config), shape)

    with ThreadPoolExecutor() as pool:
        return np.stack([*pool.map(read, indices)])


def _read(path: Path, channels: int, config: DataConfig) -> Image.Image:
    return decode(PictureRef(path), config, partial(_on_black, channels=channels))


def _on_black(image: Image.Image, channels: int) -> Image.Image:
    """Grey or RGB, in the file's own colour space, and black where it is transparent."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is not known")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def _resize_and_crop(image: Image.Image, shape: ImageShape) -> np.ndarray:
    """The image resized to cover `shape`, and centre-cropped."""
    return np.asarray(ImageOps.fit(image, (shape[1], shape[0]))).reshape(shape)
