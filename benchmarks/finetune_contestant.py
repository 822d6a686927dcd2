"""Our side of `benchmarks.finetune`: `SETTINGS [key=value ...]`, with the settings as JSON."""

import json
import sys
from pathlib import Path
from typing import Any

import jax

import jaxtrain
from benchmarks.finetune_task import RANK, Settings, records
from benchmarks.turns import Turns
from jaxtrain.core.allocator import tune_allocator


class TakeTurns(jaxtrain.Hook):
    def __init__(self, run: Any) -> None:
        self._turns = Turns()

    def start(self, *_: object) -> None:
        self._turns.begin()

    def record(self, row: dict[str, Any]) -> None:
        if "tflops" in row:
            self._facts = {"flops": row["tflops"] * row["step_seconds"] * 1e12, "loss": row["loss"]}

    def is_due(self, step: int) -> bool:
        return True

    def visit(self, state: jaxtrain.TrainState, progress: jaxtrain.Progress) -> None:
        jax.block_until_ready(state)
        self._turns.end(on=f"jax {jax.__version__}", **self._facts)
        self._turns.begin()


def main() -> None:
    tune_allocator()
    settings = Settings(**json.loads(sys.argv[1]))
    is_dpo = settings.task == "dpo"
    config = {
        "run": {"dir": str(Path(settings.folder, "run"))},
        "model": {"pretrained": settings.model},
        # Unpacked, a step of DPO has as many pairs as TRL's.
        "data": {"eval_fraction": 0}
        | ({"pack": False} if is_dpo else {"seq_len": settings.seq_len}),
        "train": {
            "objective": "dpo" if is_dpo else "lm",
            "steps": settings.steps,
            "batch_size": settings.batch_size,
            "dtype": "float32",
            "hooks": "benchmarks.finetune_contestant:TakeTurns",
        },
        "lora": {"rank": RANK, "alpha": 2 * RANK} if settings.task == "lora" else None,
        "optimizer": {"lr": settings.lr, "weight_decay": 0.0},
        "schedule": {"name": "constant", "warmup_steps": 0},
        "checkpoint": {"every": None},
    }
    jaxtrain.train(config, sys.argv[2:], data=records(settings))


if __name__ == "__main__":
    main()
