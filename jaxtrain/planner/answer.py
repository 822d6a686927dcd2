"""Searches the layouts of a config on a count of GPUs, and gives the result as JSON data."""

import logging
from collections.abc import Sequence

from jaxtrain.config import Config, auto
from jaxtrain.config.schema import amend
from jaxtrain.core.allocator import gc_paused
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.planner.advice import advise
from jaxtrain.planner.cluster import Cluster
from jaxtrain.planner.estimate import Estimate
from jaxtrain.planner.memory import Bytes
from jaxtrain.planner.proof import Proof, find_plans
from jaxtrain.planner.sampling import most_tokens
from jaxtrain.planner.search import Search, fewest_gpus
from jaxtrain.planner.workload import Workload

log = logging.getLogger(__name__)


def search_layouts(
    config: Config,
    cluster: Cluster,
    gpus: int,
    proofs: int,
    given: set[str],
    reward_models: Sequence[tuple[int, int]] = (),
) -> Json:
    """The fastest layouts under `mesh: auto`. A plan's overrides reset the `given` layout keys."""
    if (config.data.source or most_tokens(config)) and not config.data.has_seq_len:
        raise UserError("the search reads no data; set data.seq_len to the length of the examples")
    with gc_paused():
        search = Search(Workload(_with_vocabulary(config), None, reward_models), cluster, gpus)
    found, resets = find_plans(search, proofs), given.difference(auto.held_keys(config))

    def describe(estimate: Estimate, proof: Proof | None) -> Json:
        return {"overrides": estimate.choice.overrides(resets)} | _figures(search, estimate, proof)

    answer: Json = {
        "plans": [describe(*each) for each in found.plans],
        "refuted": [describe(*each) for each in found.refuted],
        "rates_source": "measured" if cluster.measured else "published",
        "parameters": search.work.parameters,
        "advice": [*advise(search, found.plans[0][0])] if found.plans else [],
        "notes": [*_notes(search, found.why_unproved, [proof for _, proof in found.plans])],
    }
    if not found.plans:
        why = "every layout needs more memory" if search.has_layout() else search.why_no_layout()
        fewest = fewest_gpus(search.work, cluster, found.margin)
        answer |= {"why_none": why, "fewest_gpus": fewest, "notes": []}
    return answer


def _with_vocabulary(config: Config) -> Config:
    if config.decoder.vocab_size:
        return config
    if not config.data.tokenizer:
        log.warning("taking the tokens for bytes; else set data.tokenizer or model.vocab_size")
    return amend(config, model={"vocab_size": load_tokenizer(config.data).vocab_size})


def _figures(search: Search, estimate: Estimate, proof: Proof | None) -> Json:
    train, seconds = search.work.config.train, estimate.seconds
    rate = train.sequences * search.work.config.data.seq_len / seconds
    peak_flops = search.gpus * search.cluster.gpu.flops(train.dtype)
    return {
        "layout": str(estimate.choice),
        "peak_bytes": round(estimate.peak),
        "memory_source": "estimated",
        "tokens_per_second": rate,
        "mfu": rate * search.work.flops / peak_flops,
        "speed_source": "estimated",
        "step_seconds": seconds,
        "days": train.steps and train.steps * seconds / 86400,
        "gpu_hours": train.steps and train.steps * seconds * search.gpus / 3600,
        "estimated_bytes": _rounded(estimate.memory),
        "estimated_sampling_bytes": _rounded(estimate.sampling),
        "estimated_host_bytes": round(estimate.host),
        "estimated_seconds": estimate.time,
        "compiled_collectives": None,
    } | (proof.figures() if proof else {})


def _rounded(sizes: Bytes) -> dict[str, int]:
    return {kind: round(size) for kind, size in sizes.items() if size}


def _notes(search: Search, why_unproved: str | None, proofs: list[Proof | None]) -> list[str]:
    config = search.work.config
    notes = {
        f"Memory is estimated, with no proof: {why_unproved}.": why_unproved,
        "Portable attention was compiled in place of cuDNN's.": any(p and p.bias for p in proofs),
        "Every completion is taken to be as long as it may be.": most_tokens(config),
        "The data is taken to have no pictures; if it has any, set data.patches.": (
            config.decoder.vision and config.data.patches is None
        ),
        "Every sequence is taken to be full of the largest pictures.": search.work.vision,
        "The islands' exchanges and outer state are not counted.": config.islands,
        "The run's length depends on the data; set train.steps for it.": not config.train.steps,
    }
    return [note for note, applies in notes.items() if applies]
