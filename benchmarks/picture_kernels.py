"""Checks a step with pictures against the reference attention, or times it, on one GPU.

The model is a shallow `qwen3-vl-8b`, with its tower's own widths and pictures of several sizes.
"""

import statistics
import sys
from itertools import cycle
from typing import Any

import jax
import numpy as np

import jaxtrain
from benchmarks import kernel
from benchmarks.contestant import random_tokens, rows_of
from benchmarks.one_step import first_steps
from benchmarks.report import report
from jaxtrain.config import Config
from jaxtrain.core.batch import TextBatch
from jaxtrain.core.patterns import part_of
from jaxtrain.core.picture_format import Grid
from jaxtrain.core.pictures import PICTURES, Picture, Placed, with_pictures
from jaxtrain.monitor.peak import peak_tflops
from jaxtrain.training.step import Step

TOLERANCE = 2**-5
"""Of a part's gradient, by its norm: eight roundings to bfloat16."""
_SHALLOW = ["model.layers=1", "model.vision.layers=2", "model.vision.deepstack_layers=[0]"]
_SHALLOW += ["model.vocab_size=8192", "train.batch_size=1", "train.scan=false"]
_SHORT = ["data.seq_len=2048", "data.patches=6144", "model.vision.two_way=true"]
_TINY = [
    "model={family: qwen3_vl, layers: 1, dim: 32, heads: 2, vocab_size: 258}",
    "model.vision={layers: 1, dim: 16, heads: 2, patch: 4, image_size: 16, two_way: true}",
    *("data.seq_len=32", "data.patches=96", "train.batch_size=1", "train.remat=none"),
]
_SHAPES = ((8, 8), (3, 4), (7, 5), (2, 6))
"""Heights and widths, in up to 8 patches. So the first has the most pixels that the model takes."""


def batch_of(config: Config) -> TextBatch:
    """Each sequence has as many pictures as its room takes, with a word before each."""
    vision, room = config.decoder.vision, config.data.patches
    assert vision and room
    form, rng = vision.picture_format(), np.random.default_rng(0)
    scale, placed, start, used = min((room / 96) ** 0.5, 8), [], 1, 0
    for shape in cycle(_SHAPES):
        grid = Grid(*(form.merge * max(1, int(side * scale / form.merge)) for side in shape))
        if (used := used + grid.patches) > room:
            break
        pixels = rng.integers(256, size=(grid.patches, form.features), dtype=np.uint8)
        placed.append(Placed(Picture(pixels, grid), [start]))
        start += form.tokens(grid.patches) + 1
    text = rows_of(random_tokens(config))
    batch = with_pictures(text, [placed] * config.train.batch_size, room, form)
    is_target = np.roll(batch.extras[PICTURES].sources, -1, axis=1) < 0
    return batch._replace(weights=batch.weights * is_target)


def built(*overrides: str) -> tuple[Config, Step, TextBatch]:
    config = jaxtrain.load_config("qwen3-vl-8b", [*overrides, "schedule.warmup_ratio=0"])
    step = jaxtrain.build_step(config, config.mesh.build(jax.devices()[:1]))
    return config, step, jax.device_put(batch_of(config), step.batch_sharding)


def check(case: str, overrides: list[str]) -> bool:
    _, step, batch = built(*overrides)
    state, reference = step.init(), built(*overrides, "train.attention=reference")[1]
    found, expected = (jax.device_get(x.gradients(state, batch)[1]) for x in (step, reference))

    def error(part: str) -> float:
        names = [name for name in expected if part_of(name) == part]
        wrong = sum(np.square(found[name] - expected[name]).sum() for name in names)
        return float(np.sqrt(wrong / sum(np.square(expected[name]).sum() for name in names)))

    errors = {part: error(part) for part in dict.fromkeys(map(part_of, expected))}
    agrees = all(each <= TOLERANCE for each in errors.values())
    report(case=case, gradient_errors=errors, agrees=agrees)
    return agrees


def measure(case: str, overrides: list[str]) -> bool:
    config, step, batch = built(*overrides)
    _, losses, seconds = first_steps(step, batch, 8)
    median = statistics.median(seconds[1:])
    work = jax.jit(lambda batch: step.model(step.shapes).work(batch))(batch)
    facts = {"patches_per_second": int((batch.extras[PICTURES].segments >= 0).sum()) / median}
    if peak := peak_tflops(jax.devices()[0].device_kind, config.train.dtype):
        facts["mfu"] = float(work["forward"] + work["backward"]) / median / peak / 1e12
    report(case=case, step_ms=1e3 * median, losses=losses, **facts)
    return losses[-1] < losses[0]


if __name__ == "__main__":
    ours = [*_SHALLOW, "train.attention=mosaic"]
    modes: dict[str, Any] = {
        "check": (check, {"pictures that attend both ways": [*ours, *_SHORT]}),
        "time": (measure, {"1 layer, and 2 of the tower": ours}),
    }
    with jaxtrain.exit_on_error():
        sys.exit(kernel.main(modes, lambda cases: dict.fromkeys(cases, _TINY)))
