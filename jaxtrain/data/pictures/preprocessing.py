"""Resizes a picture as its model's processor does, and cuts it into patches."""

import math

import numpy as np
from PIL import Image

from jaxtrain.core.picture_format import Grid, PictureFormat
from jaxtrain.core.pictures import Picture
from jaxtrain.data.pictures.reference import PictureRef

_MAX_ASPECT = 200
"""The most that Qwen's processor allows the longer side to be, over the shorter."""
_LARGEST_STEP = 2**26
"""The most pixels that padding or enlarging may make, on the way to a small square.

Only a very thin picture passes this or `_LONGEST_SIDE`. It is then resized in a cheaper way, which
rounds differently from the processor's.
"""
_LONGEST_SIDE = 2**18


def grid_of(ref: PictureRef, size: tuple[int, int], form: PictureFormat) -> Grid:
    """The patches of a picture of this height and width, unless the model cannot take it."""
    if form.resize == "native" and max(size) / min(size) > _MAX_ASPECT:
        raise ref.error(
            f"is {size[1]:,} × {size[0]:,} pixels, and this model takes none that is over "
            f"{_MAX_ASPECT} times as long as it is wide; crop or pad it"
        )
    return form.grid(*size)


def preprocess(image: Image.Image, form: PictureFormat) -> Picture:
    """The patches of an RGB picture. Pillow and NumPy release the GIL for the work."""
    grid, resample = form.grid(image.height, image.width), Image.Resampling[form.resample.upper()]
    if form.resize == "native":
        pixels = np.asarray(
            _resized(image, grid.columns * form.patch, grid.rows * form.patch, resample)
        )
    elif form.resize == "crop":
        pixels = _centre(image, form.image_size, resample)
    else:
        image = _padded(image, form.fill, resample) if form.resize == "pad" else image
        pixels = np.asarray(_resized(image, form.image_size, form.image_size, resample))
    return Picture(_patches(pixels, grid, form), grid)


def _resized(image: Image.Image, width: int, height: int, resample: int) -> Image.Image:
    if image.size == (width, height):
        return image
    # The filter's weights grow with the longer side, as does the result of the first pass.
    gap = 3.0 if max(image.size) > _LONGEST_SIDE else None
    return image.resize((width, height), resample, reducing_gap=gap)


def _centre(image: Image.Image, side: int, resample: int) -> np.ndarray:
    """The middle square of the picture, once its shorter side is `side`."""
    width, height = (int(side * own / min(image.size)) for own in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    if width * height <= _LARGEST_STEP:
        whole = np.asarray(_resized(image, width, height, resample))
        return whole[top : top + side, left : left + side]
    # Resizing the middle alone rounds a little differently.
    x, y = image.width / width, image.height / height
    box = (
        left * x,
        top * y,
        min((left + side) * x, image.width),
        min((top + side) * y, image.height),
    )
    return np.asarray(image.resize((side, side), resample, box))


def _padded(image: Image.Image, fill: tuple[int, int, int], resample: int) -> Image.Image:
    if image.width == image.height:
        return image
    if (side := max(image.size)) ** 2 > max(_LARGEST_STEP, 4 * math.prod(image.size)):
        shrink = math.isqrt(_LARGEST_STEP // 4) / side
        width, height = (max(1, round(own * shrink)) for own in image.size)
        image, side = _resized(image, width, height, resample), max(width, height)
    square = Image.new("RGB", (side, side), fill)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def _patches(pixels: np.ndarray, grid: Grid, form: PictureFormat) -> np.ndarray:
    """`[patches, patch × patch × 3]`, square by square. A rest of less than a patch is unused."""
    patch, merge = form.patch, form.merge
    pixels = pixels[: grid.rows * patch, : grid.columns * patch]
    squares = pixels.reshape(grid.rows // merge, merge, patch, -1, merge, patch * 3)
    return squares.transpose(0, 3, 1, 4, 2, 5).reshape(grid.patches, form.features)
