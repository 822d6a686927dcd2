"""Converts a picture of any mode and colour profile to opaque 8-bit sRGB."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

PNG_BITS = "bit_depth"
"""The key of an image's `info` for the bits of a sample in its PNG file."""

_BITS, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0


def as_srgb(image: Image.Image) -> Image.Image:
    """The picture in RGB, on white where it is transparent."""
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    alpha, base = None, "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        _scale_clear_colour(image)
        image = image.convert(f"{base}A")
        alpha = image.getchannel("A")
    if image.mode not in (base, "CMYK", "LAB"):
        image = image.convert(base)
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _scale_clear_colour(image: Image.Image) -> None:
    """Pillow scales a PNG's samples to 8 bits, and not the one colour that is transparent."""
    bits, clear = image.info.get(PNG_BITS, 8), image.info.get("transparency")
    if image.mode == "RGB" and bits == 16 and clear:
        image.info["transparency"] = tuple(value >> 8 for value in clear)
    elif image.mode == "L" and bits < 8 and clear and clear < 2**bits:
        image.info["transparency"] = clear * 255 // (2**bits - 1)


def _in_8_bits(image: Any) -> Image.Image:
    """Grey of 12 or 16 bits, or floats from 0 to 1. Pillow's conversion would clip them."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        grey = np.rint(values * 255).astype(np.uint8)
    elif image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        grey = (values >> (tags.get(_BITS, (16,))[0] - 8)).astype(np.uint8)
    else:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and which is white is not "
            "known: save it with 8 or 16 bits"
        )
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = ~grey
    if (clear := image.info.get("transparency")) is not None:
        grey = np.dstack([grey, (values != clear) * np.uint8(255)])
    return Image.fromarray(grey)


@lru_cache(32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is sRGB already or, as viewers have it, broken or for another mode."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode not in ("L", "RGB"):
        return transform
    # Most photographs carry one of sRGB's many profiles, which would only cost time and rounding.
    cube = (np.indices((16, 16, 16), np.uint8) * 17).reshape(3, 64, 64).transpose(1, 2, 0)
    probe = Image.fromarray(cube).convert(mode)
    moved = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(moved).max() > 1 else None
