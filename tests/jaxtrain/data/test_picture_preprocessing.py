"""A picture's patches are the pixels of its model's processor."""

import numpy as np
import pytest
from PIL import Image

from jaxtrain import UserError
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.data.pictures.preprocessing import grid_of, preprocess
from jaxtrain.data.pictures.reference import PictureRef

MEAN = (0.48, 0.46, 0.41)
FORM = PictureFormat(4, 1, "stretch", 30, 300, 4000, "bicubic", (122, 117, 104), 0, None, None)
NATIVE = FORM._replace(resize="native", merge=2)


def noise(rng, height, width):
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))


def test_patches_go_square_by_square():
    image = noise(np.random.default_rng(0), 16, 24)
    pixels, grid = preprocess(image, NATIVE)
    assert (grid, pixels.dtype) == ((4, 6), np.uint8)
    order = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (0, 3), (1, 2), (1, 3), (0, 4)]
    for at, (row, column) in [*enumerate(order), (12, (2, 0)), (23, (3, 5))]:
        patch = image.crop((4 * column, 4 * row, 4 * column + 4, 4 * row + 4))
        assert pixels[at].tobytes() == patch.tobytes()


@pytest.mark.parametrize("size", [(1, 300_000), (300_000, 1)])
def test_a_very_thin_picture_is_never_made_large(size, monkeypatch):
    made, new = [], Image.Image._new
    monkeypatch.setattr(Image.Image, "_new", lambda self, im: made.append(im.size) or new(self, im))
    image, form = Image.new("RGB", size, "red"), FORM._replace(image_size=224)
    for resize, colour in (("stretch", (255, 0, 0)), ("crop", (255, 0, 0)), ("pad", form.fill)):
        pixels, _ = preprocess(image, form._replace(resize=resize))
        assert (pixels[0].reshape(-1, 3) == colour).all()
    assert max(map(np.prod, made)) <= 2**24
    with pytest.raises(UserError, match=r"line 3: the picture x.png is .* over 200 times"):
        grid_of(PictureRef(b"", "line 3", "x.png"), size, NATIVE)


@pytest.mark.torch
@pytest.mark.parametrize("family", ["qwen", "gemma", "siglip", "clip", "llava"])
def test_pixels_are_those_of_transformers(family):
    import transformers

    square = {"height": 30, "width": 30}
    cropped = {"size": {"shortest_edge": 30}, "crop_size": square}
    native = {"size": {"shortest_edge": 300, "longest_edge": 4000}, "temporal_patch_size": 1}
    name, settings, form = {
        "qwen": ("Qwen2VL", native | {"patch_size": 4, "merge_size": 2}, NATIVE),
        "gemma": ("Gemma3", {"size": square}, FORM._replace(resample="bilinear")),
        "siglip": ("Siglip", {"size": square}, FORM),
        "clip": ("CLIP", cropped, FORM._replace(resize="crop")),
        "llava": ("Llava", cropped | {"do_pad": True}, FORM._replace(resize="pad")),
    }[family]
    processor = getattr(transformers, f"{name}ImageProcessorPil")(
        do_rescale=False, do_normalize=False, image_mean=MEAN, **settings
    )
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(1.4, 6, (200, 2))).astype(int).tolist()
    for height, width in [*sizes, (30, 30), (12, 20), (4, 800), (800, 4), (1, 1), (2, 150)]:
        image = noise(rng, height, width)
        ours, grid = preprocess(image, form)
        found = processor([image], return_tensors="np")
        theirs = found["pixel_values"]
        if family == "qwen":
            assert found["image_grid_thw"].tolist() == [[1, *grid]]
            theirs = theirs.reshape(-1, 3, 4, 4).transpose(0, 2, 3, 1)
        else:  # The patch embedding leaves out the last two rows and columns.
            theirs = theirs[0, :, :28, :28].reshape(3, 7, 4, 7, 4).transpose(1, 3, 2, 4, 0)
        np.testing.assert_array_equal(ours, theirs.reshape(ours.shape), f"{height} × {width}")
