"""The hooks that score held-out prompts, and that warn of a run which cannot be learning."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from jaxtrain.checkpoint.part import Progress
from jaxtrain.monitor.metrics import Row
from jaxtrain.training.hooks import Scheduled
from jaxtrain.training.loop import Hook
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.groups import reward_metrics
from jaxtrain.training.rl.rewards import Rewards
from jaxtrain.training.state import TrainState

log = logging.getLogger(__name__)

_PATIENCE = 10
_SYMPTOMS: dict[str, Callable[[Row], bool]] = {
    "no group's rewards have differed, so there is nothing to learn from; read the completions in "
    "samples/rollouts.jsonl, and check the rewards, grpo.max_tokens and how hard the prompts are": (
        lambda row: row["no_signal"] == 1 and row["grad_norm"] == 0
    ),
    "most tokens have been masked, since the trainer and the sampler disagree; lower optimizer.lr "
    "under grpo.lag=1, and check that a model of your own is causal and has no dropout": (
        lambda row: row["masked"] > 0.5
    ),
}


@dataclass
class EvaluateRewards(Scheduled):
    """Scores one episode for each held-out prompt, with the same random draws each time."""

    play: Callable[[TrainState], list[Episode]]
    rewards: Rewards

    def names(self, has_average: bool) -> list[str]:
        """The metrics by which checkpoints can be ranked."""
        each = [f"rewards/{name}" for name in self.rewards.names]
        average = ["average_reward"] if has_average else []
        return [f"eval_{k}" for k in ("reward", *each, *average, "completion_tokens", "truncated")]

    def visit(self, state: TrainState, progress: Progress) -> Row:
        metrics = {f"eval_{k}": v for k, v in self._score(state, progress.step).items()}
        if state.average:
            metrics["eval_average_reward"] = self._score(state.averaged, progress.step)["reward"]
        return metrics

    def _score(self, state: TrainState, taken: int) -> Row:
        episodes = self.play(state)
        return reward_metrics(episodes, self.rewards.submit(episodes, taken).result())


class WarnOfIdleSteps(Hook):
    """Says so once when many steps in a row have had little or nothing to train on."""

    def __init__(self) -> None:
        self._streaks = dict.fromkeys(_SYMPTOMS, 0)

    def record(self, row: Row) -> None:
        for advice, streak in [*self._streaks.items()] if "no_signal" in row else ():
            self._streaks[advice] = streak + 1 if _SYMPTOMS[advice](row) else 0
            if self._streaks[advice] == _PATIENCE:
                log.warning("for %d steps %s", _PATIENCE, advice)
                del self._streaks[advice]
