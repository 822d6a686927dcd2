"""When the examples of an unpacked batch are moved together, so that its padding is skipped."""

from jaxtrain.config.rl_checks import dropout_rates
from jaxtrain.config.schema import Config
from jaxtrain.models.families.moe import MoeFamily

_BLIND_TO_ROWS = ("lm", "sft", "dpo", "orpo", "simpo", "reward", "distill")
"""The objectives that sum over documents. `kto` pairs each prompt with a neighbour's reply."""


def can_compact(config: Config) -> bool:
    """Whether `data.pack=false` leaves padding that the step could skip, with the same result.

    Dropout's masks, the experts' balance loss and capacity, and low-precision scales go by the
    row. An island has rows of its own, and stages run every microbatch. Every process would
    have to decode all the pictures.
    """
    data = config.data
    is_text = config.is_decoder and not (data.source or data.stream or data.patches)
    is_sampled = config.distill and config.distill.on_policy
    if data.pack or not is_text or is_sampled or config.train.objective not in _BLIND_TO_ROWS:
        return False
    goes_by_row = dropout_rates(config) or isinstance(config.model, MoeFamily)
    in_stages = config.is_pipelined(config.mesh.pipeline) or config.memory.stream != "none"
    return not (goes_by_row or config.precision.matmul or config.islands or in_stages)


def is_compacted(config: Config) -> bool:
    """Whether a step's examples are moved into its first microbatches, and the rest skipped."""
    return config.train.microbatch_count > 1 and can_compact(config)
