"""Settings that waste the GPU whatever the layout, each with the nearest good value."""

from collections.abc import Iterator

from jaxtrain.core.errors import either
from jaxtrain.planner.estimate import Estimate
from jaxtrain.planner.search import Search
from kernels_pallas.attention.mosaic.tiles import TILINGS

_TILE = 128
_MAX_PADDING = 0.03
"""The share of the matmul tiles that may be padding with no advice."""
_FEW_TOKENS = 4096


def advise(search: Search, best: Estimate) -> Iterator[str]:
    work, gpu, grid = search.work, search.cluster.gpu, best.choice.grid
    config, model = work.config, work.model
    if gpu.cores == 1:
        return
    gain = gpu.flops("bfloat16") / gpu.flops("float32")
    if config.train.dtype == "float32" and gain > 1:
        yield f"train.dtype=float32 has 1/{gain:.0f} of the matmul rate; use bfloat16"
    if (low := config.precision.matmul) and not getattr(gpu.tflops, low):
        yield f"this GPU only emulates precision.matmul={low}, which is slower; use null"
    if work.attending and config.train.dtype != "float32":
        yield from _advise_head_dim(search, best)

    sizes = {"model.dim": (model.dim, 1), "data.seq_len": (config.data.seq_len, grid.context)}
    if model.has_dense_layer() and model.mlp_dim:
        sizes["model.mlp_dim"] = model.mlp_dim, grid.tensor
    if work.sparse:
        sizes["model.expert_dim"] = model.expert_dim, grid.shards("expert_mlp")  # type: ignore[attr-defined]
    for key, (size, shards) in sizes.items():
        step = _TILE * shards
        if (waste := -size % step / (size + -size % step)) > _MAX_PADDING or size % (8 * shards):
            cause = f"leaves {waste:.0%} of its tiles of {_TILE} empty"
            cause = cause if waste > _MAX_PADDING else "is not aligned for the tensor cores"
            split = f", split in {shards}," if shards > 1 else ""
            yield f"{key}={size}{split} {cause}; use {max(step, round(size / step) * step)}"

    each = config.train.sequences * config.data.seq_len / search.gpus
    waiting = sum(best.time.get(kind, 0) for kind in ("bubble", "FSDP", "replicas")) / best.seconds
    if each < _FEW_TOKENS and waiting > 0.15:
        sequences = search.gpus * _FEW_TOKENS / config.data.seq_len
        batch = config.train.batch_size * -int(-sequences // config.train.sequences)
        yield (
            f"train.batch_size={config.train.batch_size} gives each GPU only {each:,.0f} tokens in "
            f"a step, so it waits {waiting:.0%} of the time; use {batch}, or fewer GPUs"
        )


def _advise_head_dim(search: Search, best: Estimate) -> Iterator[str]:
    model, is_hopper = search.work.model, search.cluster.gpu.target.is_hopper
    if search.work.config.train.attention != "auto":
        return
    choice = best.choice
    backend = search.attention(choice.grid, search.work.tokens(choice), choice.context_strategy)
    if backend != "mosaic" and (is_hopper or backend != "cudnn"):
        served = [dim for dim, value_dim in TILINGS if dim == value_dim]
        if model.head_dims() not in TILINGS:
            nearest = min(served, key=lambda dim: (abs(dim - model.head_dim), -dim))
            yield (
                f"model.head_dim={model.head_dim} gets {backend} attention, and the "
                f"fastest kernels serve {either(served)}; use {nearest}"
            )
