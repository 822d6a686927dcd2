"""The `grpo` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from jaxtrain.core.section import BelowOne, Count, NonNegative, Positive, Section, Several, derived
from jaxtrain.core.user_code import Factory
from jaxtrain.training.reward_config import RewardConfig

MOST_REFILLS = 64


class EnvironmentConfig(Factory):
    """An environment's class and its arguments. A path alone stands for `{factory: path}`."""

    timeout: Positive = 120.0
    """The seconds that one call of `reset`, `step` or `close` may take."""


class GrpoConfig(Section):
    rewards: Several[RewardConfig] = ()
    """[Rewards](rewards.md), whose weighted sum is maximised, each a name or `{name, weight}`."""
    environment: EnvironmentConfig | None = None
    """A class with `reset` and `step`, for [episodes of several turns](environments.md)."""
    max_turns: Count | None = None
    """The most turns that the model takes in an environment. By default 8."""
    group_size: Annotated[int, Field(ge=2, le=2**12)] = 8
    """The completions that are sampled for each prompt, and compared with one another."""
    max_tokens: Count = 256
    """The most tokens after a prompt, with those of an environment's turns."""
    temperature: Positive = 1.0
    """The temperature of the sampling, and of every log-probability in the loss."""
    eval_temperature: NonNegative = derived()
    """That of the held-out prompts, where 0 is greedy. By default `temperature`."""
    advantage: Literal["grpo", "dr_grpo", "rloo"] = "grpo"
    """The reward less its group's mean: over their deviation, as it is, or without its own."""
    average: Literal["token", "sequence", "constant"] = derived()
    """What the loss is [a mean over](grpo.md#the-loss). By default the tokens of the batch."""
    ratio: Literal["token", "sequence"] = "token"
    """What is clipped: each token's ratio of new to old, or as in GSPO, their geometric mean."""
    clip: BelowOne = 0.2
    """The ratio is clipped below at 1 less this."""
    clip_high: NonNegative = derived()
    """It is clipped above at 1 plus this. By default `clip`; DAPO has 0.28."""
    mask_below: BelowOne = 0.5
    """A token is masked if the trainer gives it less than this times the sampler's probability."""
    mask_above: Annotated[float, Field(gt=1)] = 5.0
    """Or more than this times."""
    beta: NonNegative = 0.0
    """The weight of the KL divergence from the model that the run began with."""
    updates: Count = 1
    """The steps that are taken on each batch of rollouts."""
    lag: Literal[0, 1] = 0
    """With 1, a batch is sampled before the last one's steps, and is scored while they run."""
    refill: Annotated[int, Field(ge=0, le=MOST_REFILLS)] = 0
    """The most further rounds of sampling that replace groups whose rewards are all equal."""
    truncated: Literal["keep", "mask", "penalise"] = "keep"
    """A completion cut off at `max_tokens` counts as scored, is left out, or ranks last."""
    replay_routing: bool = False
    """Whether the trainer sends each token to the experts that the sampler chose for it."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.rewards or self.environment):
            raise ValueError("set grpo.rewards, as in [exact_match] or [rewards.py:correct]")
        if self.max_turns and not self.environment:
            raise ValueError("grpo.max_turns needs grpo.environment; set that, or null")
        by_length = "sequence" if self.ratio == "sequence" else "token"
        self.fill(average="constant" if self.advantage == "dr_grpo" else by_length)
        self.fill(clip_high=self.clip, eval_temperature=self.temperature)
        return self
