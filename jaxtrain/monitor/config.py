"""The `log` and `profile` sections."""

from jaxtrain.section import Count, Positive, Section


class LogConfig(Section):
    every: Count = 10
    """Steps between progress lines. `metrics.jsonl` has every step."""
    peak_tflops: Positive | None = None
    """One device's peak rate, for MFU. By default the maker's figure, for GPUs that are known."""


class ProfileConfig(Section):
    start: Count = 10
    """The first step in the trace."""
    steps: Count = 3
    """How many steps it covers."""
