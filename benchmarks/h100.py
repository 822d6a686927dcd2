"""Everything that needs an H100, in four stages of at most 8 minutes, the most valuable first.

Each part is a process with a deadline, so a kernel that hangs or crashes costs only its own part.
`collect` then joins the stages' files into benchmarks/results/h100.json.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.parts import Results, run_together

ROOT = Path(__file__).parents[1]
STAGE_SECONDS = 480
TINY = [
    "model={layers: 1, dim: 64, heads: 2, kv_heads: 1, mlp_dim: 128, vocab_size: 258}",
    *("data.seq_len=32", "train.batch_size=2", "train.dtype=float32"),
]
_KERNELS: tuple[str, ...]
_KERNELS = ("cross_entropy", "delta_rule", "grouped_matmul", "linear_attention", "paged_attention")
_KERNELS += ("swiglu",)
_PACKAGES = ("jax", "flax", "optax", "orbax-checkpoint", "torch", "transformers")


class Wave(NamedTuple):
    """Parts that run at the same time."""

    deadline: int
    """The second of its stage by which it must end. Time that is left passes on."""
    parts: dict[str, list[str]]


def stages(tiny: bool) -> dict[str, list[Wave]]:
    def kernel(module: str, *arguments: str) -> list[str]:
        return [f"benchmarks.{module}", *arguments, *(["--tiny"] if tiny else [])]

    def model(module: str, *arguments: str) -> list[str]:
        return [f"benchmarks.{module}", *arguments, *(TINY if tiny else [])]

    def one_step(*arguments: str) -> list[str]:
        return model("one_step", *arguments, "schedule.warmup_steps=0")

    def pictures(name: str, mode: str) -> dict[str, list[str]]:
        """It is slow to compile at any size, so it has a rehearsal of its own."""
        return {} if tiny else {f"picture {name}": kernel("picture_kernels", mode)}

    training = model("training", *(["--backend=portable"] if tiny else []))
    shares = 1 if tiny else 4  # Its time goes to compiling, on one core for each process.
    checks = {
        f"attention correctness {at + 1}": kernel("attention", "check", f"--share={at}/{shares}")
        for at in range(shares)
    } | {f"{module.replace('_', ' ')} correctness": kernel(module, "check") for module in _KERNELS}
    checks |= pictures("correctness", "check")
    # Two sequences, so that both frameworks fit in the GPU at once and can take turns.
    race = ("llama3-1b", "train.batch_size=2", "train.remat=none", "--two", "--rounds=15")
    lora = ("llama3-8b", "lora.rank=16", "data.seq_len=4096", "train.batch_size=1")
    # Its state is 81 GiB: beyond XLA's default limit, and within a host of 128.
    streamed = ("llama3-8b", "model.layers=20", "memory.stream=host", "train.remat=full")
    return {
        "correctness": [
            Wave(220, {"training": training}),
            Wave(420, checks),
            Wave(480, {"sanitizer": ["benchmarks.sanitize"]}),
        ],
        "speed": [
            Wave(160, {"llama3-1b step": model("step", *race)}),
            Wave(245, {"llama3-1b profile": one_step("llama3-1b", "--profile", "--twice")}),
            Wave(335, {"attention timings": kernel("attention", "time")}),
            Wave(370, {"paged attention timings": kernel("paged_attention", "time")}),
            Wave(410, {"grouped matmul timings": kernel("grouped_matmul", "time")}),
            Wave(440, {"cross entropy timings": kernel("cross_entropy", "time")}),
            Wave(480, pictures("timings", "time")),
        ],
        "memory": [
            Wave(140, {"offload": model("offload")}),
            Wave(230, {"llama3-8b LoRA": one_step(*lora, "train.scan=true", "--profile")}),
            Wave(340, {"streaming": one_step(*streamed, "train.scan=true", "--steps=2")}),
            Wave(385, {"fp8 timings": kernel("fp8")}),
            Wave(420, {"linear attention timings": kernel("linear_attention", "time")}),
            Wave(480, {"shampoo overhead": model("shampoo")}),
        ],
        "variants": [
            Wave(160, {"grpo": model("reinforcement", "kernels")}),
            Wave(200, {"swiglu timings": kernel("swiglu", "time")}),
            Wave(340, {"delta rule timings": kernel("delta_rule", "time")}),
            Wave(480, {"attention variant timings": kernel("attention", "time-variants")}),
        ],
    }


def install(wheels: Path, site: str) -> None:
    """Into `site`, which leaves the machine's own Python as it is."""
    if not (files := sorted(wheels.glob("*.whl"))):
        raise SystemExit(f"{wheels} has no wheels; run scripts/gather-wheels first")
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *files], check=True)


def machine(site: str) -> dict[str, Any]:
    found = reversed(list(metadata.distributions(path=[site, *sys.path])))
    versions = {each.name.replace("_", "-"): each.version for each in found}
    card = None
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        card = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return {"card": card, "python": platform.python_version()} | {
        name: versions.get(name) for name in _PACKAGES
    }


def run_stage(args: argparse.Namespace) -> bool:
    started, outcomes = time.monotonic(), []
    args.out.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as site,
        (args.out / f"{args.stage}.jsonl").open("a") as file,
    ):
        if args.wheels:
            install(args.wheels, site)
        paths = (site, str(ROOT), os.environ.get("PYTHONPATH"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        os.environ.setdefault("KERNEL_TRIAL_SECONDS", "90")
        results = Results(file)
        results.write("machine", machine(site))
        for deadline, parts in stages(args.tiny)[args.stage]:
            # The deadlines are a GPU's. A CPU, or a part that is asked for, gets the whole stage.
            end = started + (STAGE_SECONDS if args.tiny or args.only else deadline)
            if chosen := {name: part for name, part in parts.items() if args.only in name}:
                outcomes.append(run_together(chosen, end - time.monotonic(), results))
    return bool(outcomes) and all(outcomes)


def collect(folder: Path, path: Path) -> None:
    """A part that has run again replaces its earlier rows, in `folder` or already in `path`."""
    parts = json.loads(path.read_bytes())["parts"] if path.exists() else {}
    describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip()
    for file in sorted(folder.glob("*.jsonl")):
        for row in map(json.loads, file.read_text().splitlines()):
            if (name := row.pop("part")) == "machine":
                source, begun = {"commit": commit} | row, set()
            elif name in begun:
                parts[name]["rows"].append(row)
            else:
                parts[name] = source | {"rows": [row]}
                begun.add(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"parts": parts}, indent=1) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=[*stages(tiny=False), "collect"])
    parser.add_argument("--out", type=Path, default=Path("runs/h100"), help="for STAGE.jsonl")
    parser.add_argument("--wheels", type=Path, help="a folder that scripts/gather-wheels filled")
    parser.add_argument("--only", default="", metavar="TEXT", help="the parts that are so named")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal that a CPU can manage")
    args = parser.parse_args()

    if args.stage == "collect":
        collect(args.out, ROOT / "benchmarks/results/h100.json")
        return 0
    return int(not run_stage(args))


if __name__ == "__main__":
    sys.exit(main())
