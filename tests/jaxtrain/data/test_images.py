import numpy as np
import pytest
from PIL import Image

from jaxtrain.core.errors import UserError
from jaxtrain.data import images
from jaxtrain.data.config import DataConfig
from jaxtrain.data.user_source import Dataset
from tests.support import own


def opened(train, held_out=None, **keys):
    paths = [*map(str, train)] if isinstance(train, list) else str(train)
    return images.open_images(
        DataConfig(source="images", train=paths, eval=held_out and str(held_out), **keys)
    )


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels)).save(path, **options)


def flat(*value, shape=(4, 6), dtype=np.uint8):
    return np.full((*shape, len(value)), value, dtype).squeeze()


@pytest.mark.parametrize("small", [0, 2**28])
def test_a_folders_images_come_in_one_shape_with_their_classes(tmp_path, monkeypatch, small):
    monkeypatch.setattr(images, "_PRELOAD_BYTES", small)
    save(tmp_path / "train/cat/a.png", flat(1, 2, 3))
    save(tmp_path / "train/cat/deep/b.BMP", flat(9, shape=(20, 10)))
    save(tmp_path / "train/naïve dog/c.png", flat(0x4000, dtype=np.uint16))
    save(tmp_path / "train/naïve dog/d.png", flat(200, 200, 200, 0))
    (tmp_path / "train/cat/notes.txt").write_text("not an image")
    (tmp_path / "train/cat/._a.png").write_text("nor this")
    save(tmp_path / "test/naïve dog/e.png", flat(7, shape=(8, 8)))
    train, test = opened(tmp_path / "train", tmp_path / "test")
    batch = train[np.arange(4)]
    assert train.classes == ["cat", "naïve dog"] and batch["label"].tolist() == [0, 0, 1, 1]
    expected = [flat(1, 2, 3), flat(9, 9, 9), flat(64, 64, 64), flat(0, 0, 0)]
    np.testing.assert_array_equal(batch["image"], expected)
    assert test[np.arange(1)]["label"] == [1] and test.shape == (4, 6, 3)


def test_another_picture_of_the_same_name_and_size_changes_the_digest(tmp_path):
    def dataset(value):
        save(tmp_path / "d/cat/a.bmp", flat(value, value, value))
        return Dataset.of(*opened(tmp_path / "d"), None)

    first = dataset(1)
    assert first.digest == dataset(1).digest and first.digest not in dataset(2).digests
    assert "e4f408a75423980055ccced574b29520" in first.digests  # What the last release recorded.


def test_a_folder_of_splits_is_not_taken_for_one_of_classes(tmp_path):
    for value, name in enumerate(["train/cat", "train/dog", "val/dog", "test/cat"]):
        save(tmp_path / "d" / name / "a.png", flat(value))
    for train, held_out in (opened(tmp_path / "d"), opened(tmp_path / "d", tmp_path / "d")):
        assert (train.classes, len(train), len(held_out)) == (["cat", "dog"], 2, 1)
        assert held_out[np.arange(1)]["image"].max() == 2
    for name in ("train", "test", "bus"):
        save(tmp_path / "vehicles" / name / "a.png", flat(0))
    assert opened(tmp_path / "vehicles")[0].classes == ["bus", "test", "train"]


@pytest.mark.parametrize("name", ["d/stray.png", "d/cat/phone.HEIC"])
def test_a_picture_that_would_be_passed_over_is_refused(tmp_path, name):
    save(tmp_path / "d/cat/a.png", flat(1))
    (tmp_path / name).write_bytes(b"pixels")
    with pytest.raises(UserError, match=f"such as {tmp_path / name}; move or convert"):
        opened(tmp_path / "d")


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    save(tmp_path / "a/turned.png", pixels, exif=exif)
    found = opened(tmp_path, channels=1)[0][np.arange(1)]["image"]
    np.testing.assert_array_equal(found[0, ..., 0], np.rot90(pixels, -1))


@pytest.mark.parametrize("kept", [0, 30, -200])
def test_an_unreadable_image_is_reported_with_its_path(tmp_path, kept):
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    for name in ("a.jpg", "z.jpg"):
        save(path := tmp_path / "cat" / name, noise)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"the picture {path} "):
        opened(tmp_path)


def test_idx_files_are_found_by_their_folder_by_the_images_or_as_a_pair(tmp_path):
    own.write_images(tmp_path, count=6)
    pair = [tmp_path / f"train-{name}-ubyte.gz" for name in ("labels-idx1", "images-idx3")]
    train, test = opened(tmp_path, tmp_path)
    assert train.digest == opened(pair)[0].digest == opened(pair[1])[0].digest != test.digest
    batch = train[np.array([4, 2])]
    assert batch["label"].tolist() == [1, 2] and (batch["image"][[0, 1], [1, 2]] == 255).all()
    assert opened(tmp_path, image_size=4, channels=3)[0][np.arange(2)]["image"].shape == (
        2,
        4,
        4,
        3,
    )
    with pytest.raises(UserError, match=r"has the label 2, and data\.classes names only 2"):
        opened(tmp_path, classes=["a", "b"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is damaged"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: data[:4] + b"\xff" * 12, "is damaged"),
        (lambda data: data[:6], "cannot read"),
        (lambda data: b"", "neither a folder"),
        (lambda data: data[:7] + b"\x03" + data[8:-4], "a label for each"),
    ],
)
def test_a_damaged_idx_file_is_refused(tmp_path, damage, message):
    own.write_idx(path := tmp_path / "images.idx3", np.zeros((4, 2, 2), np.uint8))
    own.write_idx(tmp_path / "labels.idx1", np.zeros(4, np.uint8))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        opened(path)
