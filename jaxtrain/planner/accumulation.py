"""Chooses `train.microbatches` and `train.remat` for a given mesh, by the memory estimate."""

from collections.abc import Iterator, Sequence
from functools import cache

from jaxtrain.config import Config
from jaxtrain.config.padding import can_compact
from jaxtrain.config.rl_checks import dropout_rates
from jaxtrain.config.schema import amend
from jaxtrain.core.errors import divisors_of
from jaxtrain.planner.choice import Choice
from jaxtrain.planner.cluster import Cluster
from jaxtrain.planner.estimate import Estimate
from jaxtrain.planner.search import Search
from jaxtrain.planner.space import REMATS
from jaxtrain.planner.workload import Workload, uncovered
from jaxtrain.training.config import CHUNK_TOKENS

_SMALL_BYTES = 2**29
"""A whole batch whose activations take less is neither split nor recomputed."""
_EFFICIENT_TOKENS = {"cpu": 512, "gpu": 8192}
"""A device's tokens in a microbatch, beyond which a larger one is no faster."""
_MARGIN = 1.15
"""Most estimates are within this factor of the compiler's figure."""
_PROCESS_BYTES = 2**30
"""What Python and the compiler take of a CPU's memory, beside the step."""


def has_choice(config: Config) -> bool:
    """Whether a key is `auto`, for a model that can be estimated and is worth it. It is instant."""
    train = config.train
    if "auto" not in (train.microbatches, train.remat) or uncovered(_estimable(config)):
        return False
    model, keys = config.decoder, dict(config.model)
    hidden = max(model.mlp_dim or 0, keys.get("top_k", 0) * keys.get("expert_dim", 0))
    saved = model.layers * (8 * model.dim + 3 * hidden) * config.data.seq_len
    if vision := model.vision:
        saved += vision.depth * (8 * vision.dim + 2 * vision.mlp_dim) * (config.data.patches or 0)
    return 4 * saved * train.sequences > _SMALL_BYTES


def choose(
    config: Config,
    cluster: Cluster,
    devices: int,
    processes: int = 1,
    reward_models: Sequence[tuple[int, int]] = (),
) -> Estimate:
    """The microbatches and the remat that fit, or else those that come nearest.

    A key that is not `auto` is kept. Accumulation repeats no work, so it comes before remat.
    """
    work = Workload(_estimable(config), None, reward_models)
    search = Search(work, cluster, devices, processes)
    plain = Choice.of(config, devices // (config.islands.count if config.islands else 1))
    estimate, platform = cache(search.estimate), cluster.gpu.target.platform

    counts, is_tied = [plain.microbatches], is_tied_to_microbatches(config, plain.grid.pipeline)
    if config.train.microbatches == "auto" and not is_tied:
        counts = [*divisors_of(work.batch_size // plain.grid.shards("rows"))]
        splits = [plain._replace(microbatches=count) for count in counts]
        efficient = [each for each in splits if work.tokens(each) >= _EFFICIENT_TOKENS[platform]]
        finest = efficient[-1] if efficient else plain
        # A CPU's memory is shared with other programs, so it is spared even if all would fit.
        spares = platform == "cpu" and estimate(finest).peak < estimate(plain).peak
        if spares or _leaves_rows_empty(config):
            at = counts.index(finest.microbatches)
            counts = counts[at:] + counts[:at][::-1]

    tried, room = [], cluster.gpu.usable_bytes
    if platform == "cpu":
        room -= _PROCESS_BYTES / cluster.host.gpus
    for choice in _candidates(work, plain, counts):
        if choice == plain or search.space.checked(choice):
            tried.append(found := estimate(choice))
            if _needed(found) <= room:
                return found
    return min(tried, key=_needed)


def is_tied_to_microbatches(config: Config, ranks: int) -> bool:
    """Whether the count is more than a matter of memory, so that no machine may decide it.

    A pipeline's schedule is made of microbatches. Low-precision scales follow the tokens that are
    multiplied together. Samples are packed by microbatch, and dropout's masks go by the row.
    """
    is_packed_anew = config.distill and config.distill.on_policy == 1
    is_masked_anew = is_packed_anew and dropout_rates(config)
    return bool(config.is_pipelined(ranks) or config.precision.matmul or is_masked_anew)


def _candidates(work: Workload, plain: Choice, counts: list[int]) -> Iterator[Choice]:
    config = work.config
    is_free = config.train.remat == "auto" and work.has_backward
    for remat in REMATS if is_free else [plain.remat]:
        for count in counts:
            choice = plain._replace(remat=remat, microbatches=count)
            has_chunks = work.tokens(choice) > CHUNK_TOKENS * choice.grid.tensor
            # Chunks have low-precision scales of their own, as microbatches do.
            if remat != "streamed" or not is_free or (has_chunks and not config.precision.matmul):
                yield choice


def _needed(estimate: Estimate) -> float:
    """The bytes to allow for a step. A sampler makes do with what the state leaves."""
    return _MARGIN * sum(estimate.memory.values())


def _leaves_rows_empty(config: Config) -> bool:
    """Whether most batches have rows of padding, whose microbatches are then skipped."""
    is_sampled = config.grpo or (config.distill and config.distill.on_policy == 1)
    return bool(is_sampled) or can_compact(config)


def _estimable(config: Config) -> Config:
    """The config without attention's dropout. An estimate that misses its scores beats none."""
    return amend(config, model={"attention_dropout": 0.0}) if config.is_decoder else config
