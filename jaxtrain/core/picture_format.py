"""How a vision-language model takes a picture: its size, its patches and its place in the text."""

import math
from typing import Literal, NamedTuple, TypeAlias

Resize: TypeAlias = Literal["native", "stretch", "crop", "pad"]
Resample: TypeAlias = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
"""In the order of Pillow's numbers, which processors' files give."""


class Grid(NamedTuple):
    """A picture's size in patches."""

    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.rows * self.columns


class PictureFormat(NamedTuple):
    """What the data must know of a model to give it pictures. `model.vision` has the meanings."""

    patch: int
    merge: int
    resize: Resize
    image_size: int
    min_pixels: int
    max_pixels: int
    resample: Resample
    fill: tuple[int, int, int]
    """The colour with which `pad` makes a square."""
    extra_tokens: int
    """1 if a class token is passed on with the patches', and -1 if the first patch's is not."""
    token: int | None
    """The id that stands where each of a picture's tokens goes, once the tokenizer has given it."""
    placeholder: str | None
    """What a chat template writes for a picture, if it is not that token's text."""
    before: str = ""
    after: str = ""
    """The text around the run of tokens that replaces a placeholder, before any is tokenised."""

    def grid(self, height: int, width: int) -> Grid:
        """The patches of a picture of this size, as a viewer shows it."""
        if self.resize != "native":
            return Grid(self.image_size // self.patch, self.image_size // self.patch)
        unit = self.patch * self.merge
        sides = [round(side / unit) for side in (height, width)]
        if (pixels := math.prod(sides) * unit**2) > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            sides = [max(1, math.floor(side / shrink / unit)) for side in (height, width)]
        elif pixels < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            sides = [math.ceil(side * grow / unit) for side in (height, width)]
        return Grid(sides[0] * self.merge, sides[1] * self.merge)

    def tokens(self, patches: int) -> int:
        """How many of the text model's tokens a picture of so many patches takes."""
        return patches // self.merge**2 + self.extra_tokens

    @property
    def features(self) -> int:
        """The bytes in a patch."""
        return 3 * self.patch**2
