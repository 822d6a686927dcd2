"""The `log` and `profile` sections."""

import re

from pydantic import field_validator

from jaxtrain.section import Count, Positive, Section


class LogConfig(Section):
    every: Count = 10
    """Steps between progress lines. `metrics.jsonl` has every step."""
    peak_tflops: Positive | None = None
    """One device's peak rate, for MFU. By default the maker's figure, for GPUs that are known."""
    tensorboard: bool = True
    """Writes TensorBoard's event files to `tensorboard/` in the run folder."""
    wandb: str | None = None
    """Logs to this Weights & Biases `PROJECT` or `ENTITY/PROJECT`. Needs `jaxtrain[wandb]`."""

    @field_validator("wandb")
    @classmethod
    def _names_a_project(cls, name: str | None) -> str | None:
        part = r"[^/\\#?%:\x00-\x1f]{1,128}"
        if name is not None and not re.fullmatch(f"({part}/)?{part}", name):
            raise ValueError(
                f"log.wandb={name} must be PROJECT or ENTITY/PROJECT, each of 1 to 128 characters "
                "and with none of \\ # ? % :"
            )
        return name


class ProfileConfig(Section):
    start: Count = 10
    """The first step in the trace."""
    steps: Count = 3
    """How many steps it covers."""
