"""TRL's side of `benchmarks.grpo`: `SETTINGS OPTIONS`, both JSON. The options are GRPOConfig's."""

import json
import sys
import time
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

from benchmarks.grpo_task import Settings, Turns, brevity, records


class TimedTrainer(trl.GRPOTrainer):
    facts: dict[str, float]

    def _generate_single_turn(self, prompts: list[list[int]], *others: Any) -> tuple:
        began = time.perf_counter()
        completions, *_ = results = super()._generate_single_turn(prompts, *others)
        self.facts = {
            "sampling_seconds": time.perf_counter() - began,
            "sampled_tokens": sum(map(len, completions)),
            "trained_tokens": sum(map(len, prompts + completions)),
        }
        return results


class TakeTurns(transformers.TrainerCallback):
    def __init__(self, turns: Turns, trainer: TimedTrainer) -> None:
        self._turns, self._trainer = turns, trainer

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._turns.begin()

    def on_step_end(self, *_: object, **__: object) -> None:
        on = f"trl {trl.__version__}, torch {torch.__version__}"
        self._turns.end(on=on, **self._trainer.facts)


def main() -> None:
    settings, turns = Settings(**json.loads(sys.argv[1])), Turns()
    options = {
        "output_dir": settings.folder,
        "model_init_kwargs": {"dtype": torch.float32},
        "per_device_train_batch_size": settings.microbatch,
        "gradient_accumulation_steps": settings.microbatches,
        "num_generations": settings.group_size,
        "max_completion_length": settings.max_tokens,
        "max_steps": settings.steps,
        "learning_rate": settings.lr,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "shuffle_dataset": False,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    config = trl.GRPOConfig(**options | json.loads(sys.argv[2]))
    data = Dataset.from_list(records(settings))
    trainer = TimedTrainer(settings.model, brevity, config, train_dataset=data)
    trainer.add_callback(TakeTurns(turns, trainer))
    trainer.train()


if __name__ == "__main__":
    main()
