"""Checks that the largest bundled configs fit H100s at their full depth, with no GPU present.

The tests compile the same configs at 1 to 4 layers.
"""

import argparse
import json
import sys
from typing import NamedTuple

import jax

import jaxtrain
from benchmarks.absent_h100 import compile_programs, h100s, sampling_peak
from benchmarks.report import report
from jaxtrain.config import Config
from jaxtrain.config.build import build_abstract_state
from jaxtrain.config.load import CONFIGS
from jaxtrain.config.tree import read_tree

GIB = 2**30


class Fit(NamedTuple):
    config: str
    gpus: int
    most_gib: float
    overrides: tuple[str, ...] = ()
    least_gib: float = 0
    """What must be on the fullest GPU. A peak below it has been miscounted."""
    least_host_gib: float = 0
    sizes_of: str | None = None
    """A config with the sizes of this one's pretrained model, which is then not downloaded."""

    def load(self, *overrides: str) -> Config:
        model = []
        if self.sizes_of:
            section = read_tree(CONFIGS.locate(self.sizes_of), CONFIGS)["model"]
            model = [
                "model=null",
                f"model={json.dumps(section)}",
                "train.epochs=null",
                "train.steps=1",
            ]
        return jaxtrain.load_config(self.config, [*model, *self.overrides, *overrides])


STAGES = ("mesh.pipeline=4", "mesh.tensor=8", "train.microbatches=32")
_EXPERTS = ", ".join(f"blocks.*.mlp.experts.{part}" for part in ("gate", "up", "down"))
_MXFP4 = f"precision.published={{format: mxfp4, layers: [{_EXPERTS}]}}"
FITS = {
    "8b": Fit("llama3-8b", 8, 70),
    "8b-128k": Fit("llama3-8b-128k", 8, 75, ("train.remat=streamed",)),
    "8b-1gpu": Fit("llama3-8b-1gpu", 1, 71, (), 8 * 8e9 / GIB, least_host_gib=8 * 8e9 / GIB),
    "8b-grpo": Fit("llama3-8b-grpo", 8, 71, sizes_of="llama3-8b"),
    "30b-a3b": Fit("qwen3-30b-a3b", 32, 75),
    "qwen3.5": Fit("qwen3.5-9b", 8, 75),
    "qwen3.5-sft": Fit("qwen3.5-9b-sft", 8, 75, sizes_of="qwen3.5-9b"),
    "qwen3.5-lora": Fit("qwen3.5-9b-lora", 1, 75, sizes_of="qwen3.5-9b"),
    "qwen3-vl": Fit("qwen3-vl-8b", 8, 71),
    "qwen3-vl-sft": Fit("qwen3-vl-8b-sft", 8, 71, ("data.patches=32768",), sizes_of="qwen3-vl-8b"),
    "gpt-oss": Fit("gpt-oss-20b", 8, 75),
    "gpt-oss-sft": Fit("gpt-oss-20b-sft", 8, 75, sizes_of="gpt-oss-20b"),
    "gpt-oss-lora": Fit("gpt-oss-20b-lora", 1, 75, (_MXFP4,), sizes_of="gpt-oss-20b"),
    "405b": Fit("llama3-405b", 512, 75, STAGES, 16 * 405e9 / 512 / GIB),
}


def step_fits(fit: Fit) -> bool:
    peaks, programs = compile_programs(config := fit.load(), fit.gpus)
    if config.grpo:
        peaks = [*peaks, sampling := sampling_peak(config, fit.gpus)]
        report(training_gib=max(peaks[:-1]) / GIB, sampling_gib=sampling / GIB)
    peak, memory = max(peaks) / GIB, next(iter(programs)).memory_analysis()
    on_host = memory.host_argument_size_in_bytes / GIB if memory else 0
    fits = fit.least_gib < peak < fit.most_gib and on_host >= fit.least_host_gib
    report(config=" ".join([fit.config, *fit.overrides]), gpus=fit.gpus, peak_gib=peak, fits=fits)
    return fits


def initialisation_over_shard(config: Config) -> float:
    """The peak memory of initialising on 8 GPUs, over one's shard of the weights and moments."""
    mesh = config.mesh.build(h100s())
    abstract = build_abstract_state(config, mesh, None, config.optimizer.build())
    shard = 12 * sum(leaf.size for leaf in abstract.shapes.params.values()) / 8
    memory = abstract.initializer().lower(0, {}).compile().memory_analysis()
    assert memory is not None
    return memory.peak_memory_in_bytes / shard


def initialisation_fits() -> bool:
    ratio = initialisation_over_shard(jaxtrain.load_config("llama3-8b"))
    report(config="llama3-8b", initialisation_over_shard=ratio, fits=ratio < 1.4)
    return ratio < 1.4


def main() -> int:
    parser, names = argparse.ArgumentParser(description=__doc__), [*FITS, "init"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    outcomes = [step_fits(FITS[x]) if x in FITS else initialisation_fits() for x in args.only]
    return int(not all(outcomes))


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        sys.exit(main())
