"""Decodes a picture as a viewer shows it: upright, in sRGB, and on white where it is clear."""

import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from PIL import Image, ImageFile

from jaxtrain.core.errors import RunError, either
from jaxtrain.data.pictures.colours import PNG_BITS, as_srgb
from jaxtrain.data.pictures.fetching import open_file
from jaxtrain.data.pictures.reference import ORIENTATION, PictureOptions, PictureRef

# Pillow opens more, but EPS runs Ghostscript, and icons are decoded before their size is known.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_EXIF_AS_TEXT = (b"Raw profile type exif", b"XML:com.adobe.xmp")
_OTHER_FILES = {
    rb"\Z": "is empty; copy it again",
    rb"....ftypavi[fs]": "is AVIF, which this Pillow cannot read; upgrade it, or convert the file",
    rb"....ftyp(hei|hev|mif1|msf1)": "is HEIC; convert it to JPEG, as `heif-convert` does",
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI": "is a video; give its frames as pictures",
    rb".*<(!doctype )?html": "is a web page; give the picture that it shows",
    rb".*<svg": "is SVG; draw it as a PNG of the size that you want, as `rsvg-convert` does",
    rb"%PDF|%!PS|\xc5\xd0\xd3\xc6": "is PDF or PostScript; draw each page as a PNG",
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull`",
}


def measure(ref: PictureRef, options: PictureOptions) -> tuple[int, int]:
    """The height and the width of what `decode` gives, from the file's header."""
    with _opened(ref, options) as image:
        width, height = _stored_size(image)
        return (width, height) if _orientation(image) >= 5 else (height, width)


def decode(
    ref: PictureRef,
    options: PictureOptions,
    convert: Callable[[Image.Image], Image.Image] = as_srgb,
) -> Image.Image:
    """The picture in RGB, or as `convert` has it. Of several frames or pages, it is the first."""
    with _opened(ref, options) as image:
        if ImageFile.LOAD_TRUNCATED_IMAGES and image.format in ("JPEG", "MPO", "PNG", "GIF", "BMP"):
            image.fp = _Whole(image.fp)
        turn = _TURNS.get(_orientation(image))
        if image.format == "TIFF":
            turn = None  # Pillow turns it as it loads it.
            if math.prod(image.size) > (Image.MAX_IMAGE_PIXELS or math.inf):
                # It would check its own limit when it allocates the pixels.
                image.im = Image.new(image.mode, _stored_size(image), None).im
        image.load()
        shown = convert(image)
    shown = shown if turn is None else shown.transpose(turn)
    shown.info = {}  # What it said has been applied, and must not be again.
    return shown


@contextmanager
def _opened(ref: PictureRef, options: PictureOptions) -> Iterator[Any]:
    with open_file(ref, options) as file:
        try:
            image = _identified(file, ref)
            if (pixels := math.prod(image.size)) > options.image_pixel_limit:
                raise ref.error(
                    f"has {image.width:,} × {image.height:,} = {pixels:,} pixels, and "
                    f"data.image_pixel_limit={options.image_pixel_limit}; shrink it, or raise that"
                )
            yield image
        except (RunError, MemoryError):
            raise
        except Image.DecompressionBombError as error:
            raise ref.error(f"is too large for Pillow ({error}); shrink it") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            # Some quote the file, which may be anything that a record's path leads to.
            cause = "" if re.search(r"""\bb['"]""", str(error)) else f" ({error})"
            raise ref.error(f"cannot be decoded{cause}; replace it, or remove it") from None


def _identified(file: BinaryIO, ref: PictureRef) -> ImageFile.ImageFile:
    """As `Image.open`, whose own limit on pixels belongs to the whole process."""
    Image.init()
    start = file.read(1024)
    for name in FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(start[:16]) is True and not _is_heic(start):
            file.seek(0)
            image = factory(file, "")
            if name == "PNG":
                image.info[PNG_BITS] = start[24]
            return image
    advice = (text for kind, text in _OTHER_FILES.items() if re.match(kind, start, re.S | re.I))
    raise ref.error(next(advice, f"is not {either(FORMATS)}; convert it to one of those"))


def _is_heic(start: bytes) -> bool:
    """HEIC and AVIF files may name the same container, and differ in the brands that follow."""
    return start[4:12] in (b"ftypmif1", b"ftypmsf1") and b"avi" not in start[12:64]


def _stored_size(image: Any) -> tuple[int, int]:
    """The width and the height before any turn. Pillow's own size for a TIFF is after some."""
    return (image.tag_v2[256], image.tag_v2[257]) if image.format == "TIFF" else image.size


def _orientation(image: Any) -> int:
    """The number of the turn that EXIF or XMP asks for. Broken metadata asks for none."""
    with suppress(Exception):
        if image.format == "PNG" and "exif" not in image.info:
            _find_late_exif(image)
        # PNG's own method would decode the pixels.
        if (number := Image.Image.getexif(image).get(ORIENTATION)) in _TURNS:
            return int(number)
    return 1


def _find_late_exif(image: Any) -> None:
    """Reads the metadata that some programs write after a PNG's pixels."""
    image.fp.seek(at := 8)
    while len(header := image.fp.read(8 + len(_EXIF_AS_TEXT[0]))) >= 8:
        size, kind = struct.unpack_from(">I4s", header)
        if kind == b"eXIf":
            image.fp.seek(at + 8)
            image.info["exif"] = image.fp.read(min(size, 2**20))
        elif header[8:].startswith(_EXIF_AS_TEXT) and at > image.tile[0].offset:
            image.load()  # Pillow parses such a text only after the pixels.
        elif kind != b"IEND":
            image.fp.seek(at := at + size + 12)
            continue
        return


class _Whole(io.BytesIO):
    """A copy of a file whose end is an error, though a program has told Pillow to pad it."""

    def __init__(self, file: BinaryIO) -> None:
        file.seek(0)
        super().__init__(file.read())

    def read(self, size: int | None = -1) -> bytes:
        if not (content := super().read(size)) and size:
            raise EOFError("the file is truncated")
        return content
