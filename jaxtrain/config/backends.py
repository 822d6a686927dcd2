"""Chooses each kernel back end that the config leaves at `auto`, by a trial on this device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxtrain.config.build import build_abstract_state
from jaxtrain.config.fused_mlps import swiglu_calls
from jaxtrain.config.schema import Config, amend
from jaxtrain.config.teacher import as_run, teachers_layout
from jaxtrain.config.validate import check_layout
from jaxtrain.core.errors import RunError, UserError
from jaxtrain.core.files import cache_dir, explain_os_errors
from jaxtrain.core.types import Json
from jaxtrain.models.families.base import Family
from jaxtrain.models.families.moe import MoeFamily
from jaxtrain.models.layers.grouped_linear import padded_rank
from jaxtrain.models.precision import checking
from jaxtrain.models.precision.scaling import RECIPES, BlockScaling
from jaxtrain.parallel.hosts import from_primary, gather, is_primary
from jaxtrain.parallel.rules import shards
from jaxtrain.parallel.token_dispatch import MoeConfig
from jaxtrain.training import exchange_check
from kernels_pallas import cross_entropy, grouped_matmul, hopper, paged_attention, swiglu
from kernels_pallas.attention import Call, choose_backend, still_serves
from kernels_pallas.target import Target
from kernels_pallas.trial import LIMIT, Trial


def attention_backend(config: Config, mesh: Mesh, record: Json) -> dict[str, str]:
    """The attention back end. They round differently, so a resumed run keeps its own if it can."""
    calls = _attention_calls(config, mesh)
    situation = f"{config.train.attention} on {jax.local_devices()[0].device_kind} for {calls}"
    situation = situation.replace(", ahead=False", "")  # As the records of released runs have it.
    if config.train.attention != "auto" or not calls:
        return {"backend": config.train.attention, "for": situation}
    earlier = record.get("attention")
    if earlier and earlier["for"] == situation and _still_serves(earlier["backend"], calls):
        return dict(earlier)
    return {"backend": _fastest_attention(calls), "for": situation}


def with_checked_backends(config: Config, mesh: Mesh, record: Json | None = None) -> Config:
    """The config with each "auto" back end that fails its trial replaced. All processes call it.

    Args:
      record: the run's, whose winners of races are kept. It is given that of the MLP's race.
    """
    record = {} if record is None else record
    if config.train.attention == "auto":
        attention = from_primary(partial(attention_backend, config, mesh, record))["backend"]
        config = amend(config, train={"attention": attention})
    _check_block_scaling(config)
    config = _with_checked_layers(config, mesh)
    if config.train.mlp == "auto" and not hopper.why_not(config.train.dtype, Target.current()):
        record["mlp"] = from_primary(partial(_mlp_backend, config, mesh, record.get("mlp") or {}))
        config = amend(config, train={"mlp": record["mlp"]["backend"]})
    if not (teacher := config.teacher):
        return config
    # The two models share their back ends, so one that fails on either's shapes is left by both.
    # The divergence reads the teacher's head, and no cross-entropy kernel does.
    checked = _with_checked_layers(amend(as_run(config), train={"cross_entropy": "portable"}), mesh)
    config = amend(config, train={"linear_attention": checked.train.linear_attention})
    moe = {"moe": checked.moe}
    if config.moe:
        return config.model_copy(update=moe)
    return config.with_teacher(teacher.model_copy(update=moe)) if teacher.moe else config


def paged_attention_backend(calls: list[paged_attention.Call]) -> str:
    """The back end for generation: "auto" unless it fails its trial. All processes call it."""
    check = _explain_trial_errors()(paged_attention.check_backend)
    return from_primary(partial(check, calls, _verdicts()))


def tower_attention_backend(calls: list[Call]) -> str:
    """The back end of a tower in generation, which must serve every size. All processes call it."""
    is_sound = bool(calls) and from_primary(partial(_still_serves, "mosaic", calls))
    return "mosaic" if is_sound else "portable"


def _attention_calls(config: Config, mesh: Mesh) -> list[Call]:
    """A device's calls of attention, with those of any teacher, which has the same back end."""
    calls = check_layout(config, mesh).attention_calls
    return calls + teachers_layout(config, mesh).attention_calls if config.teacher else calls


def _with_checked_layers(config: Config, mesh: Mesh) -> Config:
    if not isinstance(model := config.model, Family):
        return config
    config = amend(config, **from_primary(partial(_run_trials, config, model, mesh)))
    if isinstance(model, MoeFamily) and config.moe:
        is_sound = _exchange_is_sound(config.moe, mesh, config.train.dtype)
        return config if is_sound else amend(config, moe={"exchange": "portable"})
    return config


def _verdicts() -> Path:
    return cache_dir() / "kernels"


@contextmanager
def _explain_trial_errors() -> Iterator[None]:
    """Explains what keeps a trial from starting: a bad limit, or a cache that cannot be written."""
    with explain_os_errors(f"write to {_verdicts()}, which JAXTRAIN_CACHE would move"):
        try:
            yield
        except ValueError as error:
            if not str(error).startswith(f"set {LIMIT} "):
                raise
            raise UserError(str(error)) from error


@_explain_trial_errors()
def _fastest_attention(calls: list[Call]) -> str:
    try:
        return choose_backend(calls, _verdicts())
    except RuntimeError as error:
        raise RunError(f"{error}; name a back end with train.attention") from error


@_explain_trial_errors()
def _still_serves(name: str, calls: list[Call]) -> bool:
    return still_serves(name, calls, _verdicts())


@_explain_trial_errors()
def _mlp_backend(config: Config, mesh: Mesh, earlier: Json) -> dict[str, str]:
    calls = list[swiglu.Call]()
    if isinstance(config.model, Family):
        calls = sorted(swiglu_calls(config, mesh, build_abstract_state(config, mesh).model()))
    situation = f"{jax.local_devices()[0].device_kind} for {calls}"
    winner = earlier["backend"] if earlier.get("for") == situation else None
    return {"backend": swiglu.check_backend(calls, _verdicts(), winner), "for": situation}


@_explain_trial_errors()
def _exchange_is_sound(moe: MoeConfig, mesh: Mesh, dtype: str) -> bool:
    """Whether the ragged all-to-all passes its trial. All follow the primary's cached verdict."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if shards("experts") == 1 or not moe.is_native():
            return True
    trial = Trial("exchange of tokens", "ragged_all_to_all", _verdicts() if is_primary() else None)

    def excess(_: str) -> object:
        error = exchange_check.exchange_error(mesh, moe, dtype)
        return None if error <= exchange_check.TOLERANCE else f"{error:.3g}"

    return not from_primary(trial.is_barred) and all(gather(trial.passes(excess)))


@_explain_trial_errors()
def _run_trials(config: Config, model: Family, mesh: Mesh) -> dict[str, dict[str, str]]:
    train, dtype = config.train, config.train.dtype
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        vocab = model.local_vocab_size()
        experts = model.expert_shapes() if isinstance(model, MoeFamily) else []
    found: dict[str, dict[str, str]] = {"train": {}}
    common: dict[str, Any] = {"dtype": dtype, "cache_dir": _verdicts()}
    if train.cross_entropy == "auto":
        cap = getattr(model, "logit_cap", None)
        name = cross_entropy.check_backend(dim=model.dim, rows=vocab, soft_cap=cap, **common)
        found["train"]["cross_entropy"] = name
    for layer in dict.fromkeys(model.linear_layers()) if train.linear_attention == "auto" else ():
        if layer.kernel and layer.kernel.check_backend(**layer.kernel_shape(), **common) != "auto":
            found["train"]["linear_attention"] = "portable"
    if isinstance(model, MoeFamily) and config.moe and config.moe.kernel == "auto":
        found["moe"] = {"kernel": _expert_kernel(config, model, experts)}
    return found


def _expert_kernel(config: Config, model: MoeFamily, shapes: list[tuple[int, int]]) -> str:
    """Tries what the step compiles: an adapter's thin tiles, and the model's own activation."""
    if lora := config.lora:
        (width, dim), ranks = shapes[-1], [lora.rank, *(lora.ranks or {}).values()]
        for rank in dict.fromkeys(map(padded_rank, ranks)):
            shapes = [*shapes, (dim, rank), (rank, width)]
    activation = model.expert_activation()
    is_fused = activation.is_gated and activation.is_fusable and not model.has_expert_bias
    return grouped_matmul.check_backend(
        shapes,
        dtype=config.train.dtype,
        cache_dir=_verdicts(),
        fp8=config.precision.matmul == "fp8",
        activation=activation if is_fused else None,
    )


def _check_block_scaling(config: Config) -> None:
    """The emulation would be slower than no low precision at all, so there is no falling back."""
    recipe = RECIPES.get(name := config.precision.matmul or "")
    if not (isinstance(recipe, BlockScaling) and Target.current().has_block_scaling):
        return
    error = from_primary(partial(checking.block_scaling_error, recipe, config.train.dtype))
    if error > checking.TOLERANCE:
        raise UserError(
            f"this GPU's {name} matmuls are off by {error:.3g} of their largest result, where "
            f"{checking.TOLERANCE} is allowed; set precision.matmul=fp8, or null"
        )
