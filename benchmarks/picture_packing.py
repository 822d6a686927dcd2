"""Padding in tokens and in patches when examples with pictures are packed, at Qwen3-VL-8B's format.

    python -m benchmarks.picture_packing --seq-len 8192 --max-pixels 1048576

The examples are made up: 0 to 3 pictures from thumbnails to scanned pages, and text whose lengths
have a long tail. No file is read, but the sizes are derived and packed as those of a run are.
"""

import argparse
import time
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.report import report
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.data.config import DataConfig
from jaxtrain.data.packing.patches import with_sizes
from jaxtrain.data.packing.sequences import ExampleSequences
from jaxtrain.data.store.holdout import Selection
from jaxtrain.data.store.part_pictures import PartPictures, arrange
from jaxtrain.data.store.token_store import StorePart
from jaxtrain.models.towers.config import TowerConfig

KINDS = {
    (128, 128): 0.15,  # Thumbnails.
    (480, 640): 0.45,  # Photographs, as COCO has them.
    (720, 1280): 0.15,  # Charts and frames.
    (1080, 1920): 0.10,  # Screenshots.
    (1650, 1275): 0.10,  # Pages at 150 dots an inch,
    (2200, 1700): 0.05,  # and at 200.
}
"""Heights and widths, with their shares of the pictures. Each side varies by a quarter."""
COUNTS = (0.15, 0.65, 0.13, 0.07)
"""The shares of the examples with 0, 1, 2 and 3 pictures."""
_SIZES = 20_000


def made_up(count: int, form: PictureFormat) -> StorePart:
    """A store's examples without their tokens. Text has a median of 170, and 1% over 1,900."""
    rng = np.random.default_rng(0)
    kinds = np.array([*KINDS])[rng.choice(len(KINDS), _SIZES, p=[*KINDS.values()])]
    sizes = (kinds * rng.uniform(0.75, 1.25, kinds.shape)).astype(int).tolist()
    shown = rng.choice(len(COUNTS), count, p=COUNTS)
    ends = np.append(0, shown.cumsum())
    grids = np.array([form.grid(*size) for size in sizes])[rng.integers(_SIZES, size=ends[-1])]
    uses = np.arange(ends[-1])
    table: Any = SimpleNamespace(form=form, grids=grids, uses=uses, ends=ends, broken=uses[:0])
    table.hashes = uses.astype(np.uint64)
    table.grid = lambda number: SimpleNamespace(patches=int(grids[number].prod()))
    # A picture has one token and two markers. They follow a header, and the reply follows them.
    offsets = np.append(0, np.cumsum(20 + 3 * shown + rng.lognormal(5, 1.1, count).astype(int)))
    places = np.repeat(offsets[:-1] - 3 * ends[:-1], shown) + 3 * uses + 4
    own = arrange(table, places, offsets, 15 + 3 * shown, np.zeros(count, np.uint32), 1)
    blank = np.broadcast_to(0, own["offsets"][-1])
    of_examples: Any = {"labels": blank, "needs": own["needs"], "targets": blank, "places": []}
    pictures = PartPictures(table, own)
    return StorePart(blank, own["offsets"], own["keys"], pictures=pictures, **of_examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=100_000)
    parser.add_argument("--max-pixels", type=int, default=4096**2)
    parser.add_argument("--seq-len", type=int, help="by default it follows from the examples")
    parser.add_argument("--patches", type=int, help="by default it follows from the examples")
    arguments = parser.parse_args()
    tower = TowerConfig(layers=27, dim=1152, heads=16, max_pixels=arguments.max_pixels)
    part = made_up(arguments.examples, form := tower.picture_format())
    config = DataConfig(seq_len=arguments.seq_len, patches=arguments.patches).with_pictures(form)

    start = time.process_time()
    config = with_sizes(config, [("the examples", [part])], None)
    seq_len, room = config.seq_len, config.patches or 0
    packed = ExampleSequences(Selection(part), seq_len, True, None, room)
    report(
        seq_len=seq_len,
        patches=room,
        examples=packed.examples,
        cut=len(packed.cut),
        dropped=len(packed.dropped),
        sequences=len(packed),
        token_padding=1 - packed.positions / len(packed) / seq_len,
        patch_padding=1 - packed.patches / len(packed) / room,
        cpu_seconds=time.process_time() - start,
    )


if __name__ == "__main__":
    main()
