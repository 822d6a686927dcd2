"""Turns what a record gives for a picture into a reference to it. No picture is opened."""

import base64
import io
import os
import posixpath
import re
import reprlib
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias
from urllib.parse import quote, unquote, unquote_to_bytes

from jaxtrain.core.errors import UserError
from jaxtrain.core.object_stores import is_url

ORIENTATION = 0x0112
"""The EXIF tag that says how a viewer turns a picture."""

Folder: TypeAlias = Path | str
"""A folder on this host, or the URL of one."""

_SHOWN_CHARS = 200
# How JPEG, PNG, GIF and WebP files begin in base64.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s-]{40,}", re.ASCII)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}|P[4-6]\n\d"
    rb"|....(ftyp(avi|hei|mif1)|jP  )",
    re.S,
)
_ROOT = re.compile(r"hf://datasets/[^/]+/[^/]+|[^/]+//[^/]+")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class PictureOptions(Protocol):
    """The `data` keys that say which pictures may be read. `ReadOptions` has them."""

    @property
    def image_urls(self) -> bool: ...

    @property
    def image_pixel_limit(self) -> int: ...


class PictureRef(NamedTuple):
    """A picture that has not been read yet."""

    source: Path | str | bytes
    """An absolute path, a URL, or the content of the picture's file."""
    where: str = ""
    """The record's location, as in "train.jsonl, line 3"."""
    name: str = ""
    """The path as the record gives it, or which of the record's pictures this is."""

    @property
    def is_on_the_web(self) -> bool:
        return isinstance(self.source, str) and _is_on_the_web(self.source)

    def error(self, fault: str) -> UserError:
        """The error for a `fault` such as "is missing", with the file, the line and the path."""
        found = "" if isinstance(self.source, bytes) else _shown(str(self.source))
        name = f"{self.name} ({found})" if self.name and found not in ("", self.name) else ""
        start = f"{self.where}: " if self.where else ""
        subject = " ".join(filter(None, ["the picture", name or self.name or found]))
        return UserError(f"{start}{subject} {fault}")


def reference(
    value: object, where: str = "", folder: Folder | Sequence[Folder] = (), name: str = ""
) -> PictureRef:
    """The picture of a path, a URL, a data URI, bytes, a PIL image or `{bytes, path}`.

    Errors do not say `where`, since a reader adds that to all of a record's.

    Args:
      folder: what a path is relative to, by default the working folder. Of several, the first
        that has the file.
      name: what messages call a picture that has no path.
    """
    if isinstance(value, PictureRef):
        return value
    if isinstance(value, Mapping):
        value, name = _of_struct(value, name)
    if is_pil_image(value):
        value = _encoded(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return PictureRef(bytes(value), where, name)
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UserError(
            "a picture must be a path, a URL, a data URI, bytes or a PIL image; found "
            f"{reprlib.repr(value):.80}"
        )
    if value[:5].lower() == "data:" or _BASE64.fullmatch(value):
        return PictureRef(embedded(value), where, name)
    folders = [folder] if isinstance(folder, Folder) else folder or [Path()]
    return PictureRef(_located(value, folders), where, _shown(value))


def embedded(text: str) -> bytes:
    """The bytes of a data URI, or of bare base64 in either alphabet."""
    if text[:5].lower() == "data:":
        header, _, text = text.partition(",")
        if not header.lower().rstrip().endswith("base64"):
            return unquote_to_bytes(text)
    digits = "".join(unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise UserError(f"a picture's base64 is damaged: {text!r:.40}; encode it again") from None


def begins_as_a_picture(content: bytes) -> bool:
    return bool(_SIGNATURE.match(content))


def as_data_uri(value: object) -> str | None:
    """A PIL image or a picture's bytes in a form that JSON can hold, or None for anything else."""
    content = _encoded(value) if is_pil_image(value) else value
    if not (isinstance(content, bytes | bytearray) and begins_as_a_picture(bytes(content[:16]))):
        return None
    return f"data:;base64,{base64.b64encode(content).decode()}"


def is_pil_image(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _encoded(image: Any) -> bytes:
    """A PIL image as a file's content, without loss, and with what decides how it is shown."""
    from PIL import Image

    # Until its pixels are loaded, an image cannot have been changed.
    is_untouched = getattr(image, "tile", None) and not getattr(image, "decoderconfig", None)
    try:
        if is_untouched and not image.tell() and (file := getattr(image, "fp", None)):
            file.seek(0)
            return bytes(file.read())
        image.load()
        exif, content = Image.Exif(), io.BytesIO()
        exif[ORIENTATION] = image.getexif().get(ORIENTATION, 1)
        if image.mode in ("HSV", "YCbCr", "RGBX", "RGBa", "La", "PA"):
            image = image.convert("LA" if image.mode == "La" else "RGBA")
        kind = "PNG" if image.mode in _PNG_MODES else "TIFF"
        profile = image.info.get("icc_profile")
        image.save(content, kind, exif=exif, icc_profile=profile, compress_level=1)
    except Exception as error:  # Pillow raises many kinds, for a closed file among others.
        raise UserError(f"a PIL image cannot be read ({error}); give its path instead") from None
    return content.getvalue()


def _of_struct(fields: Mapping[str, object], name: str) -> tuple[object, str]:
    """What `datasets` stores for a picture, or OpenAI's `{url}`. Bytes win over a path."""
    given = {key: value for key, value in fields.items() if value not in (None, "", b"")}
    if {"type": "bytes"} in (given, given.get("bytes")):  # What a data set's other bytes become.
        raise UserError(f"the picture {given.get('path', name)} has bytes of no known format")
    if not given or given.keys() - {"bytes", "path", "url"}:
        raise UserError(
            'a picture that is an object must have "bytes", "path" or "url", and no more; found '
            f"{[*given]!r:.200}"
        )
    place = given.get("path") or given.get("url")
    if (content := given.get("bytes")) is None:
        return place, name
    return embedded(content) if isinstance(content, str) else content, _shown(str(place or name))


def _located(text: str, folders: Sequence[Folder]) -> Path | str:
    if text[:7].lower() == "file://":
        # Programs write both file://{path} and real URIs, in which a space is %20.
        path = re.sub("^localhost/", "/", text[7:])
        return _first_found(path, unquote(path, errors="surrogateescape"), folders)
    if _is_on_the_web(text.strip()):
        return text.strip()
    remote = folders[0] if isinstance(folders[0], str) else None
    if is_url(text):
        if remote and _root_of(text).partition("@")[0] == _root_of(remote).partition("@")[0]:
            return text
        raise UserError(
            f"the picture {_shown(text)} is at a URL that is not http or https; for an object "
            "store or the hub, set data.image_folder to a folder of its bucket or repository"
        )
    if remote is None or text.startswith("/"):
        return _first_found(text, text.strip().replace("\\", "/"), folders)
    root, path = _root_of(remote), text.strip().replace("\\", "/")
    inside = posixpath.join(remote[len(root) :], quote(path) if _is_on_the_web(root) else path)
    return root + posixpath.normpath(f"/{inside.lstrip('/')}")


def _first_found(written: str, meant: str, folders: Sequence[Folder]) -> Path:
    """The file of a path as it is `written` or, unless that exists, as it is likely `meant`."""
    # macOS may write an accent apart from its letter, in the record or in the file's name.
    spellings = written, meant, *(unicodedata.normalize(form, meant) for form in ("NFC", "NFD"))
    local = [folder for folder in folders if isinstance(folder, Path)] or [Path()]
    paths = [(folder / name).absolute() for folder in local for name in dict.fromkeys(spellings)]
    if len(paths) == 1:
        return paths[0]
    return next(filter(os.path.lexists, paths), (local[0] / meant).absolute())


def _root_of(url: str) -> str:
    """A URL's bucket, host or repository."""
    return found[0] if (found := _ROOT.match(url)) else url


def _is_on_the_web(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def _shown(name: str) -> str:
    """A path for messages. A URL's password and query may be secrets."""
    if is_url(name) and not name.startswith("hf://"):
        name = re.sub(r"://[^/]*@", "://", name.partition("?")[0])
    return name if len(name) <= _SHOWN_CHARS else f"{name[:_SHOWN_CHARS]}..."
