"""Whether GRPO learns: a tiny model to reverse digits, and SmolLM2 to do sums.

`reverse` stops fine-tuning as soon as 18% of the answers are right, and leaves the rest to a
reward for each right digit. Its control has the same rewards, shuffled within each batch.
`kernels` is for a GPU, and needs no download: a random model is rewarded for writing letters.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from itertools import zip_longest
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

import jaxtrain
from benchmarks.report import report
from jaxtrain.core.batch import TextBatch

Records = list[dict[str, str]]

_FIRST_ACCURACY = 0.18
_TUNING = {
    "model": {"family": "gpt2", "layers": 2, "dim": 96, "heads": 12, "mlp_dim": 96},
    "data": {"tokenizer": "bytes", "seq_len": 16, "pack": False, "eval_fraction": 0},
    "train": {"objective": "sft", "steps": 625, "batch_size": 32},
    "optimizer": {"lr": 1e-3},
    "schedule": {"name": "constant", "warmup_steps": 20},
    "checkpoint": {"every": None},
    "log": {"every": 1000},
}
_REVERSING = {
    "data": {"eval_fraction": 0},
    "train": {"objective": "grpo", "steps": 600, "batch_size": 16},
    "grpo": {"max_tokens": 8},
    "optimizer": {"lr": 3e-4, "weight_decay": 0},
    "schedule": {"name": "cosine", "warmup_steps": 20},
    "checkpoint": {"every": None},
    "log": {"every": 100},
}
_KERNELS = (
    "model={layers: 4, dim: 1024, heads: 8, kv_heads: 2, mlp_dim: 2816}",
    *("data.tokenizer=bytes", "data.seq_len=512", "train.steps=30", "train.microbatches=2"),
    *(
        "grpo.rewards=[benchmarks.reinforcement:letters]",
        "schedule={name: constant, warmup_steps: 0}",
    ),
    "optimizer.lr=1e-3",
)
_WIDEST_GAP = 2**-4
"""In nats: a few roundings in bfloat16 of a logit of about 4."""


def reversals(count: int) -> Records:
    """Distinct strings of 4 to 6 digits, each with its reverse."""
    draw, strings = random.Random(0), dict[str, None]()
    while len(strings) < count:
        strings["".join(draw.choices("0123456789", k=draw.randint(4, 6)))] = None
    shuffled = draw.sample([*strings], count)
    return [{"prompt": f"{digits}=", "completion": digits[::-1]} for digits in shuffled]


def sums() -> Records:
    problems = [
        {"question": f"What is {a} {sign} {b}?", "answer": str(a + b if sign == "+" else a - b)}
        for sign in "+-"
        for a in range(11, 50)
        for b in range(2, 10)
    ]
    return random.Random(0).sample(problems, len(problems))


def right_digits(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The share of places at which a completion has the answer's digit, over the longer one."""
    pairs = zip(completions, answer, strict=True)
    return [statistics.fmean(a == b for a, b in zip_longest(*pair)) for pair in pairs]


def shuffled(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    rewards = right_digits(completions, answer)
    return random.Random("".join(completions)).sample(rewards, len(rewards))


def greedy_accuracy(model: jaxtrain.LoadedModel, records: Records) -> float:
    replies = model.generate([each["prompt"] for each in records], max_tokens=8)
    pairs = zip(replies, records, strict=True)
    return statistics.mean(
        cast(jaxtrain.Completion, reply).text == each["completion"] for reply, each in pairs
    )


def steps_to_first_accuracy(settings: list[str]) -> int:
    """The steps of fine-tuning after which that share is right, of examples not yet seen."""
    with jaxtrain.open_run(jaxtrain.load_config(_TUNING, settings)) as run:
        step = jaxtrain.build_step(run.config, run.mesh)

        @jax.jit
        def accuracy(state: jaxtrain.TrainState, batch: TextBatch) -> jax.Array:
            is_wrong = step.model(state)(batch).argmax(axis=2) != batch.targets
            return 1 - (is_wrong * batch.weights).max(axis=1).mean()

        state, batches = run.state(step), [batch for _, batch in run.batches(step)]
        for count, batch in enumerate(batches[:-16]):
            if np.mean([accuracy(state, each) for each in batches[-16:]]) >= _FIRST_ACCURACY:
                return count
            state, _ = step(state, cast(TextBatch, batch))
    raise jaxtrain.UserError("fine-tuning never came to answer enough of the prompts")


def reverse(seed: int, overrides: list[str], has_control: bool, folder: Path) -> None:
    held_out, tuning, prompts = np.split(np.array(reversals(41_000)), [1000, 21_000])
    problems = [{"prompt": each["prompt"], "answer": each["completion"]} for each in prompts]

    def settings(name: str, *more: str) -> list[str]:
        return [f"run.seed={seed}", f"run.dir={folder / name}", *more]

    folder.mkdir()
    (file := folder / "tuning.json").write_text(json.dumps([*tuning]))
    steps = steps_to_first_accuracy(settings("trial", f"data.train={file}"))
    tuned = jaxtrain.train(_TUNING, settings("sft", f"train.steps={steps}"), file).model
    tuned.save(folder / "tuned")
    report(seed=seed, sft_steps=steps, accuracy=greedy_accuracy(tuned, [*held_out]))
    for name in ("right_digits", "shuffled")[: 1 + has_control]:
        reward = f"grpo.rewards=[benchmarks.reinforcement:{name}]"
        given = settings(name, f"model.pretrained={folder / 'tuned'}", reward, *overrides)
        started = time.monotonic()
        result = jaxtrain.train(_REVERSING, given, problems)
        seconds, accuracy = time.monotonic() - started, greedy_accuracy(result.model, [*held_out])
        report(seed=seed, rewards=name, accuracy=accuracy, seconds=seconds, **_medians(result))


def answer(overrides: list[str], folder: Path) -> None:
    problems = sums()
    settings = [
        *("train.epochs=null", "train.steps=30", "grpo.max_tokens=20", "eval.every=null"),
        f"run.dir={folder / 'run'}",
    ]
    started = time.monotonic()
    result = jaxtrain.train("smollm2-grpo", [*settings, *overrides], problems[128:], problems[:128])
    for row in result.metrics:
        report(**{k: v for k, v in row.items() if k == "step" or k.endswith(("reward", "ated"))})
    report(seconds=time.monotonic() - started, **_medians(result))
    questions = [each["question"] for each in problems[:6]]
    replies = cast(list[jaxtrain.Completion], result.model.generate(questions, 20, chat=True))
    report(**{question: reply.text for question, reply in zip(questions, replies, strict=True)})


def letters(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [
        statistics.mean(chr(byte).isalpha() and byte < 128 for byte in ids)
        for ids in completion_ids
    ]


def write_letters(overrides: list[str], folder: Path) -> bool:
    """Whether the reward rises, with a sampler whose kernels agree with the trainer's."""
    settings = [*_KERNELS, *overrides, f"run.dir={folder / 'run'}"]
    length = jaxtrain.load_config(_REVERSING, settings).data.seq_len - 8
    problems = [{"prompt": f"{number}:"} for number in range(1000)]
    result = jaxtrain.train(_REVERSING, [*settings, f"grpo.max_tokens={length}"], problems)
    rewards, medians = [row["reward"] for row in result.metrics], _medians(result)
    agrees = min(rewards[-3:]) > max(rewards[:3]) and medians["sampler_gap"] < _WIDEST_GAP
    report(first_reward=rewards[0], last_reward=rewards[-1], **medians, agrees=agrees)
    return agrees


def _medians(result: jaxtrain.TrainResult) -> dict[str, float]:
    rows = [row for row in result.metrics if "reward" in row]
    names = ("sampler_gap", "masked", "sampling_seconds", "reward_seconds", "training_seconds")
    return {name: float(statistics.median(row[name] for row in rows)) for name in names}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["reverse", "smollm2", "kernels"])
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="for GRPO")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for reverse")
    parser.add_argument("--no-control", action="store_true")
    args = parser.parse_intermixed_args()

    with tempfile.TemporaryDirectory() as folder:
        if args.task == "kernels":
            return int(not write_letters(args.overrides, Path(folder)))
        if args.task == "smollm2":
            answer(args.overrides, Path(folder))
        for seed in args.seeds if args.task == "reverse" else ():
            reverse(seed, args.overrides, not args.no_control, Path(folder, str(seed)))
    return 0


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        sys.exit(main())
