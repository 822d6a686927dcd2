"""A PIL image that is decoded when its pixels are first used, as one from `Image.open` is."""

from typing import Any

from PIL import Image

from jaxtrain.data.pictures.decoding import decode
from jaxtrain.data.pictures.reference import PictureRef


class LazyPicture(Image.Image):
    """A picture that has been measured, as a viewer shows it. `filename` is the record's name."""

    image_urls = False
    _ref: PictureRef | None = None

    def __init__(self, ref: PictureRef, height: int, width: int) -> None:
        super().__init__()
        self._ref, self._mode, self._size, self.filename = ref, "RGB", (width, height), ref.name
        self.image_pixel_limit = height * width

    def load(self) -> Any:
        if self._ref:
            self.im, self._ref = decode(self._ref, self).im, None
        return super().load()
