"""Validates a config against a mesh, and gives each device's kernel calls under that layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

from jaxtrain.config.fused_mlps import check_named_backend
from jaxtrain.config.schema import Config
from jaxtrain.core.errors import UserError, divisors_of, either
from jaxtrain.models.families.base import Family
from jaxtrain.models.families.moe import MoeFamily
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.layers.weights import dotted
from jaxtrain.models.plain_module import methods_of
from jaxtrain.models.protocol import Model
from jaxtrain.models.vision.base import VisionConfig
from jaxtrain.parallel.context_parallel import ContextParallel
from jaxtrain.parallel.mesh import has_bfloat16
from jaxtrain.parallel.rules import check_divides, named_axes, shards
from jaxtrain.parallel.token_dispatch import MoeConfig
from jaxtrain.training.abstract_state import AbstractState
from jaxtrain.training.memory import MemoryConfig
from jaxtrain.training.objectives import Objective, TokenObjective
from jaxtrain.training.objectives.functions import JointObjective
from jaxtrain.training.pipeline.plan import check_pipeline
from kernels_pallas import attention, cross_entropy, grouped_matmul

_RECIPES = {
    "vit": "classify",
    "resnet": "classify",
    "two_towers": "contrastive",
    "dit": "diffusion",
}


class Layout(NamedTuple):
    execution: Execution
    attention_calls: list[attention.Call]


def check_layout(config: Config, mesh: Mesh) -> Layout:
    """Refuses a mesh, a strategy or a back end that does not fit."""
    devices = mesh.devices.flat if isinstance(mesh, Mesh) else ()
    processes = len({device.process_index for device in devices}) or 1
    return check_abstract_layout(
        config.with_dtype(has_bfloat16(mesh)), mesh.abstract_mesh, processes
    )


def check_abstract_layout(config: Config, mesh: AbstractMesh, processes: int) -> Layout:
    model, train = config.model, config.train
    size, moe = train.microbatch_size, config.moe or MoeConfig()
    with jax.sharding.use_abstract_mesh(mesh):
        if isinstance(model, Family):
            model.check_mesh()
        moe.check_mesh()
        if size % shards("rows"):
            least = shards("rows") * train.microbatch_count
            raise UserError(
                f"{train.sequences_key}={train.sequences} must be a multiple of {least}, which is "
                f"{named_axes('rows')} × train.microbatches={train.microbatch_count}"
            )
        if config.islands:
            _check_ranks(mesh.size, processes, "islands.count", config.islands.count)
        if config.is_pipelined(mesh.shape["pipeline"]):
            _check_ranks(mesh.size, processes, "mesh.pipeline", mesh.shape["pipeline"])
            _check_memory_in_stages(config.memory)
            check_stages(config, mesh.shape["pipeline"], train.sequences // shards("rows"))
        strategy, calls = None, list[attention.Call]()
        if isinstance(model, Family):
            strategy, calls = _check_decoder(config, model)
        elif isinstance(model, VisionConfig):
            calls = model.attention_calls(size, train.dtype)
        with _blamed_on("train.attention"):
            for call in calls:
                attention.resolve_backend(train.attention, call)
    execution = Execution(
        attention=train.attention,
        linear_attention=train.linear_attention,
        cross_entropy=train.cross_entropy,
        mlp=train.mlp if isinstance(model, Family) else "reference",  # Others get no trial.
        context_strategy=strategy,
        chunk_tokens=train.chunk,
        moe=moe,
        offloads=config.memory.offload_activations,
        dtype=train.dtype,
        remat=train.remat_policy,
        scan=train.scan,
    )
    return Layout(execution, calls)


def check_own_parts(
    config: Config, mesh: Mesh, abstract: AbstractState, objective: Objective
) -> None:
    """Refuses what a model or an objective cannot do, once both are known."""
    family, model = config.model.family, abstract.model()
    if isinstance(objective, TokenObjective) and family in _RECIPES:
        raise UserError(
            f"the model needs a loss; run recipes/{_RECIPES[family]}.py, or name one with "
            "train.objective=FILE.py:NAME"
        )
    if isinstance(config.model, Family) and not methods_of(model).is_built_in:
        raise UserError(f"the model is not the config's {family}; set model={{family: custom}}")
    check_named_backend(config.with_dtype(has_bfloat16(mesh)), mesh, model)
    is_joint = isinstance(objective, JointObjective)
    acts_on_blocks = config.train.remat_policy != "none" or config.train.scan
    if acts_on_blocks and isinstance(model, Model) and not model.blocks:
        raise UserError("train.remat and train.scan act on self.blocks, and the model has none")
    named = {name for names in abstract.names.values() for name in names}
    if mesh.shape["tensor"] > 1 and not named & {"heads", "mlp", "vocab", "expert_mlp"}:
        raise UserError(
            "mesh.tensor splits the axes that are named heads, mlp or vocab, and the model's "
            "weights have none; name them, or use mesh.fsdp"
        )
    in_stages = "memory.stream" if config.memory.stream != "none" else ""
    in_stages = "a pipeline" if config.is_pipelined(mesh.shape["pipeline"]) else in_stages
    if apart := "islands" if config.islands else in_stages:
        if is_joint:
            raise UserError(
                f"a Joint objective needs the whole batch, so it does not work with {apart}"
            )
        if moving := next(iter(abstract.statistics), None):
            raise UserError(
                f"the model changes its variable {moving}, so it does not work with {apart}"
            )
    if in_stages and not any(name.startswith("blocks.0.") for name in abstract.names):
        raise UserError(
            f"{in_stages} needs the model's layers in self.blocks, an nnx.List; subclass "
            "jaxtrain.Model, or give them to jaxtrain.run_blocks"
        )
    for paths in nnx.find_duplicates(model) if in_stages else ():
        if len({path[:2] if path[0] == "blocks" else () for path in paths}) > 1:
            raise UserError(
                f"{in_stages} keeps the blocks apart, and {dotted(paths[0])} is also "
                f"{dotted(paths[-1])}; give each its own"
            )


def check_stages(config: Config, ranks: int, local_batch: int) -> None:
    """Refuses a schedule that does not fit the layers, or a device's share of the batch."""
    usable = [*divisors_of(local_batch)]
    if layers := getattr(config.model, "layers", None):  # Or they are checked once they are built.
        check_pipeline(config.pipeline, ranks, config.train.microbatch_count, layers, usable=usable)


def _check_ranks(devices: int, processes: int, key: str, ranks: int) -> None:
    """Refuses ranks that straddle processes: JAX cannot send only some shards to another."""
    usable = [n for n in divisors_of(devices) if n % processes == 0 or processes % n == 0]
    if ranks not in usable:
        raise UserError(
            f"{key}={ranks} must divide the {processes} processes, or be a multiple of "
            f"them; use {either(usable)}, or start a process for each device"
        )


def _check_memory_in_stages(memory: MemoryConfig) -> None:
    """A stage keeps its weights and gradients on device, replicated over `data`, for a step."""
    refused = {
        f"memory.zero={memory.zero}": memory.zero > 1,
        f"memory.stream={memory.stream}": memory.stream != "none",
        "memory.offload_optimizer": memory.offload_optimizer > 0,
    }
    if setting := next((setting for setting, is_set in refused.items() if is_set), None):
        raise UserError(
            f"{setting} does not work in a pipeline; use memory.zero=1 or mesh.fsdp, or set "
            "mesh.pipeline=1 and pipeline=null"
        )


def _check_decoder(config: Config, model: Family) -> tuple[str, list[attention.Call]]:
    """A decoder's context parallel strategy and attention calls, once its layout is checked."""
    train, seq_len = config.train, config.data.seq_len
    ContextParallel.of_mesh().check(seq_len)
    tokens = train.microbatch_size * seq_len // shards("batch")
    check_divides("heads", tokens, f"a device's {tokens} tokens (data.seq_len={seq_len})")
    strategy = model.context_strategy(config.mesh.context_strategy, train.attention)
    _check_backends(config, model)
    if model.vision and config.data.patches:
        model.vision.check_mesh(model.dim)
    sizes = (train.microbatch_size, seq_len, train.dtype, strategy, config.data.patches)
    return strategy, model.attention_calls(*sizes)


def _check_backends(config: Config, model: Family) -> None:
    train, dtype = config.train, config.train.dtype
    with _blamed_on("train.linear_attention"):
        for layer in model.linear_layers():
            if kernel := layer.kernel:
                kernel.resolve_backend(train.linear_attention, **layer.kernel_shape(), dtype=dtype)
    with _blamed_on("train.cross_entropy"):
        vocab = model.local_vocab_size()
        cross_entropy.resolve_backend(train.cross_entropy, dim=model.dim, rows=vocab, dtype=dtype)
    if config.moe and isinstance(model, MoeFamily):
        with _blamed_on("moe.kernel"):
            for k, n in model.expert_shapes():
                grouped_matmul.resolve_backend(config.moe.kernel, k=k, n=n, dtype=dtype)


@contextmanager
def _blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{key}: {error}; use auto") from None
