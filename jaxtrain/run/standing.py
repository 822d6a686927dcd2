"""Warns of a checkpoint that is about to be exported, if it is not its run's best result."""

import math
from collections.abc import Iterator

from jaxtrain.checkpoint.config import BestConfig
from jaxtrain.config.load import validate
from jaxtrain.monitor.metrics import iter_rows
from jaxtrain.run.find_checkpoint import StoredStep
from jaxtrain.training.trend import Trend


def reservations(stored: StoredStep, is_averaged: bool = False) -> Iterator[str]:
    """A sentence each, if the run is unfinished, had diverged by this step, or had a better one."""
    record, steps = stored.run.read_record(), stored.store.steps()
    config = validate(record["config"])
    by_loss = BestConfig(metric="eval_average_loss" if is_averaged else "eval_loss")
    by_reward = BestConfig(
        metric="eval_average_reward" if is_averaged else "eval_reward", mode="max"
    )
    rule = config.checkpoint.keep_best or (by_reward if config.grpo else by_loss)
    trend = Trend(config.faults.loss_rise, config.has_built_in_loss)
    scores: dict[int, float] = {}
    reached = 0
    for row in iter_rows(stored.run.metrics):
        reached = max(reached, row["step"])
        if row["step"] <= stored.step:
            trend.add(row)
        if row["step"] >= record.get("scored_from", 0) and rule.metric in row:
            is_number = isinstance(value := row[rule.metric], int | float)
            scores[row["step"]] = value if is_number else math.nan

    # Earlier releases did not record where `train.epochs` ends.
    last = record.get("last_step") or config.train.steps
    if steps[-1] < (last or reached):
        of = f" of {last}" if last else ""
        yield f"The run is unfinished: its newest checkpoint is step {steps[-1]}{of}."
    if rise := trend.divergence():
        sound = [step for step in steps if step <= trend.turns[-1]]
        before = f" {stored.run.checkpoints}/{sound[-1]} is from before that." if sound else ""
        yield f"The run had diverged: {rise}.{before}"
    elif skipping := trend.skipping(config.faults.skipped_share):
        yield f"The run had diverged: {skipping}."
    yield from _better_steps(stored, steps, rule, scores)


def _better_steps(
    stored: StoredStep, steps: list[int], rule: BestConfig, scores: dict[int, float]
) -> Iterator[str]:
    """A sentence on a step with a better metric. An unscored step takes the score before it."""
    if (judged := max((step for step in scores if step <= stored.step), default=None)) is None:
        return
    sign = 1 if rule.mode == "min" else -1
    costs = {step: math.inf if math.isnan(s) else sign * s for step, s in scores.items()}
    better = sorted((step for step in costs if costs[step] < costs[judged]), key=costs.__getitem__)
    if not better:
        return
    best, kept = better[0], next((step for step in better if step in steps), None)
    found = (
        f"Step {best} had a better {rule.metric}: {scores[best]:.4f}, against "
        f"{scores[judged]:.4f} at step {judged}."
    )
    if kept is None:
        yield f"{found} It has no checkpoint; checkpoint.keep_best keeps the best of a run."
    else:
        name = f"{stored.run.checkpoints}/{kept}"
        yield f"{found} The best checkpoint is {name}, with {scores[kept]:.4f}."
