"""A picture is taken as a viewer shows it, and is fetched only if that is allowed."""

import io
import os
import struct
import threading
import time
import warnings
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, features

from jaxtrain import UserError
from jaxtrain.data.pictures import fetching
from jaxtrain.data.pictures.decoding import decode, measure
from jaxtrain.data.pictures.reference import ORIENTATION, PictureRef, reference
from jaxtrain.data.readers import ReadOptions

OPTIONS, WHITE = ReadOptions(), (255, 255, 255)
# Six blocks, each of its own grey, so that every turn and flip differs.
UPRIGHT = np.kron(np.arange(6, dtype=np.uint8).reshape(2, 3) * 50, np.ones((16, 16), np.uint8))
# How a camera stores an upright picture under each number, by the EXIF standard.
STORED = {
    **{1: UPRIGHT, 2: UPRIGHT[:, ::-1], 3: UPRIGHT[::-1, ::-1], 4: UPRIGHT[::-1]},
    **{5: UPRIGHT.T, 6: np.rot90(UPRIGHT), 7: UPRIGHT[::-1, ::-1].T, 8: np.rot90(UPRIGHT, -1)},
}
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_IS_GREEN = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")


def saved(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def shown(value, options=OPTIONS):
    ref = reference(value, "a.jsonl, line 3")
    image = decode(ref, options)
    assert image.mode == "RGB"
    assert measure(ref, options) == (image.height, image.width)
    return np.asarray(image, int)


def exif_of(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(bits, colour_type, row, *chunks, size=(1, 1)):
    header = chunk(b"IHDR", struct.pack(">IIBB3x", *size, bits, colour_type))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + row))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + chunk(b"IEND", b"")


def plain(mode, colour, kind="PNG", **options):
    return saved(Image.new(mode, (8, 8), colour), kind, **options)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "TIFF lzw", "AVIF"])
def test_every_orientation_comes_upright(kind):
    if kind == "AVIF" and "avif" not in features.get_supported():
        pytest.skip("this Pillow has no AVIF")
    options = {"compression": "tiff_lzw"} if "lzw" in kind else {"quality": 100}
    options = {} if kind == "TIFF" else options
    for number, stored in STORED.items():
        content = saved(stored, kind[:4], exif=exif_of(number), **options)
        assert np.abs(shown(content) - UPRIGHT[..., None]).max() < 5, number
    loaded = Image.open(io.BytesIO(content))
    loaded.load()
    assert np.abs(shown(loaded) - UPRIGHT[..., None]).max() < 5


def test_orientation_may_be_in_xmp_or_after_the_pixels_and_a_broken_one_is_ignored():
    bare, upright = saved(STORED[6]), saved(UPRIGHT)
    for content in (
        saved(STORED[6], "JPEG", xmp=XMP, quality=100),
        saved(STORED[6], "TIFF", tiffinfo={700: XMP}),
        bare[:-12] + chunk(b"eXIf", exif_of(6).tobytes()[6:]) + bare[-12:],
        bare[:-12] + chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP) + bare[-12:],
        upright[:33] + chunk(b"eXIf", b"broken") + upright[33:],
        saved(UPRIGHT, exif=exif_of(9)),
    ):
        assert np.abs(shown(content) - UPRIGHT[..., None]).max() < 5


@pytest.mark.parametrize("hidden", [(255, 0, 0), (0, 0, 255)])
def test_what_is_transparent_is_white_whatever_colour_it_hides(hidden):
    indexed = Image.new("P", (8, 8), hidden)
    deep = struct.pack(">3H", *(value * 256 + 7 for value in hidden))
    for value in (
        *(plain("RGBA", (*hidden, 0), kind, exact=True) for kind in ("PNG", "WEBP", "TIFF")),
        *(saved(indexed, kind, transparency=0) for kind in ("PNG", "GIF")),
        plain("RGB", hidden, transparency=hidden),
        plain("LA", (hidden[0], 0)),
        plain("I;16", 300, transparency=300),
        png(16, 2, deep, chunk(b"tRNS", deep)),
        png(2, 0, b"\x40", chunk(b"tRNS", b"\0\1")),
        Image.new("RGBA", (8, 8), (*hidden, 0)),
    ):
        assert (shown(value) == WHITE).all()
    assert (shown(plain("RGBA", (*hidden, 51))) == np.array(hidden) // 5 + 204).all()


def profile(kind, tags):
    """An ICC profile of version 2. `kind` is its class, its colours and those that it gives."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + white}
    table, at = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table, at = table + name + struct.pack(">II", at, len(content)), at + len(content)
    return struct.pack(">I4xI12s12x32s60s", at, 0x02100000, kind, b"acsp", white) + b"".join(
        [table, *tags.values()]
    )


LINEAR_GREY = profile(b"mntrGRAYXYZ ", {b"kTRC": struct.pack(">4s4xIH2x", b"curv", 1, 256)})
# Full cyan has a lightness of 60.8, which is 147 in sRGB. Full black has 0.
CORNERS = b"".join(bytes([light, 128, 128, 0, 128, 128]) * 4 for light in (255, 155))
TABLE = struct.pack(">4s4x3Bx9i", b"mft1", 4, 3, 2, *(65536 * np.eye(3, dtype=int)).flat)
RAMP = bytes(range(256))
CYAN_IS_GREY = profile(b"prtrCMYKLab ", {b"A2B0": TABLE + RAMP * 4 + CORNERS + RAMP * 3})


def test_every_mode_and_profile_gives_the_colour_that_a_viewer_shows(tmp_path):
    red, blue = (Image.new("RGB", (8, 8), name) for name in ("red", "blue"))
    (misnamed := tmp_path / "a.jpg").write_bytes(saved(red))
    cases = [
        (misnamed, (255, 0, 0)),
        (plain("1", 1), WHITE),
        (plain("CMYK", (0, 255, 255, 0), "JPEG", quality=100), (255, 0, 0)),
        (plain("LAB", (137, 128, 128), "TIFF"), 128),
        *((plain("I;16", 0x4000, kind), 64) for kind in ("PNG", "TIFF", "PPM", "JPEG2000")),
        (plain("F", 0.25, "TIFF"), 64),
        (plain("RGB", "red", icc_profile=RED_IS_GREEN), (0, 255, 0)),
        (plain("RGBA", (255, 0, 0, 51), icc_profile=RED_IS_GREEN), (204, 255, 204)),
        (plain("RGB", "red", icc_profile=RED_IS_GREEN[:200]), (255, 0, 0)),
        (plain("L", 70, icc_profile=RED_IS_GREEN), 70),
        (plain("L", 128, icc_profile=LINEAR_GREY), 188),
        (plain("CMYK", (255, 0, 0, 0), "JPEG", icc_profile=CYAN_IS_GREY), 147),
        *(
            (saved(red, kind, save_all=True, append_images=[blue], lossless=True), (255, 0, 0))
            for kind in ("GIF", "PNG", "WEBP", "TIFF", "MPO")
        ),
    ]
    for number, (value, colour) in enumerate(cases):
        assert np.abs(shown(value) - colour).max() <= 1, number
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    assert (shown(saved(noise, icc_profile=SRGB)) == noise).all()


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "WEBP"])
def test_a_truncated_file_is_an_error(kind, is_padded, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_padded)
    content = saved(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), kind)
    assert shown(content).shape == (64, 64, 3)
    with pytest.raises(UserError, match="line 3: the picture cannot be decoded"):
        shown(content[:-900])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing.*data.image_folder"),
        (os.mkfifo, "is a pipe"),
        (os.mkdir, "is a folder"),
        (b"", "is empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is HEIC; convert"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "is HEIC; convert"),
        (b'<?xml version="1.0"?>\n<svg/>', "is SVG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "is PDF or PostScript"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"words", "is not JPEG, PNG"),
        *((start + b" of a private text", "cannot be decoded; ") for start in (b"P1", b"P1 2 2")),
        (plain("I", 70_000, "TIFF"), "which is white is not known"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_names_the_file_the_line_and_the_path(content, message, tmp_path):
    path = tmp_path / "x.png"
    if content is not None:
        content(path) if callable(content) else path.write_bytes(content)
    with pytest.raises(
        UserError, match=rf"a.jsonl, line 3: the picture x.png \({path}\) .*{message}"
    ):
        decode(reference("x.png", "a.jsonl, line 3", tmp_path), OPTIONS)


def test_the_limit_on_pixels_is_ours_alone_and_needs_only_the_header(monkeypatch):
    huge = PictureRef(png(8, 2, b"", size=(20_000, 10_000)))
    with warnings.catch_warnings(action="error"):
        for read in (measure, decode):
            with pytest.raises(UserError, match=r"200,000,000 pixels.*data.image_pixel_limit"):
                read(huge, OPTIONS)
        assert measure(huge, ReadOptions(image_pixel_limit=200_000_000)) == (10_000, 20_000)
        contents = [saved(STORED[6], kind, exif=exif_of(6)) for kind in ("JPEG", "PNG", "TIFF")]
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
        assert all(np.abs(shown(c) - UPRIGHT[..., None]).max() < 5 for c in contents)
    assert Image.MAX_IMAGE_PIXELS == 10


class _Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(name := self.path[1:].partition("?")[0])
        is_first, body = self.server.asked.count(name) == 1, saved(UPRIGHT)
        if name == "silent":
            return time.sleep(0.3)
        statuses = {"gone": 404, "busy": 503 if is_first else 200, "moved": 302, "to-ftp": 302}
        self.send_response(statuses.get(name, 200))
        self.send_header("Location", "/a" if name == "moved" else "ftp://127.0.0.1:1/a")
        if name != "long":
            self.send_header("Content-Length", len(body) + (name == "cut" and is_first))
        self.end_headers()
        self.wfile.write(body * (100 if name == "long" else 1))
        return None

    def log_message(self, *_):
        pass


def test_a_url_is_asked_for_only_if_allowed_and_within_limits(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(fetching, "_PAUSES", (0, 0))
    monkeypatch.setattr(fetching, "_DOWNLOAD_BYTES", 2000)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Pictures) as server:
        server.asked, root = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            for read in (measure, decode, fetching.read_bytes):
                with pytest.raises(UserError, match=r"set data.image_urls=true"):
                    read(reference(f"{root}/a"), OPTIONS)
            assert server.asked == []
            allowed = ReadOptions(image_urls=True)
            for name in ("é 1", "busy", "cut", "moved"):
                assert fetching.read_bytes(reference(name, "", root), allowed) == saved(UPRIGHT)
            assert server.asked == ["%C3%A9%201", "busy", "busy", "cut", "cut", "moved", "a"]
            faults = {"gone": "HTTP 404", "long": "over 2,000 bytes", "to-ftp": "unknown url type"}
            for name, message in (faults | {"silent": "timed out"}).items():
                monkeypatch.setattr(fetching, "_TIMEOUT_SECONDS", 0.05 if name == "silent" else 20)
                with pytest.raises(UserError, match=f"/{name} [^?]*{message}"):
                    decode(reference(f"{root}/{name}?secret"), allowed)
            assert server.asked.count("gone") == 1
        finally:
            server.shutdown()
