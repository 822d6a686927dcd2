"""From a config to a training step, with no data and no real devices."""

from collections.abc import Callable
from functools import partial

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.errors import UserError
from jaxtrain.models.patterns import select
from jaxtrain.models.sparse import Sparse
from jaxtrain.objectives import Objective, RelativeObjective
from jaxtrain.objectives.dpo import DirectPreference, DpoConfig
from jaxtrain.objectives.lm import LanguageModelling
from jaxtrain.parallel.dispatch import MoeConfig
from jaxtrain.parallel.rules import check_divides, named_axes, shards
from jaxtrain.train.gradients import Loss
from jaxtrain.train.state import Blueprint, MakeModel
from jaxtrain.train.step import Step
from jaxtrain.train.update import Update
from kernels_pallas import grouped_matmul
from kernels_pallas.attention import Call, resolve_backend

_OBJECTIVES: dict[str, Callable[[Config], Objective | RelativeObjective]] = {
    "lm": lambda config: LanguageModelling(),
    "sft": lambda config: LanguageModelling(),
    "dpo": lambda config: DirectPreference(config.dpo or DpoConfig()),
}


def check_layout(config: Config, mesh: Mesh) -> list[Call]:
    """Refuses a mesh or a back end that does not fit, and gives each device's attention calls."""
    train, rows, seq_len = config.train, config.train.microbatch_size, config.data.seq_len
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        config.model.check_mesh()
        if rows % shards("batch"):
            least = shards("batch") * train.microbatches
            raise UserError(
                f"train.batch_size={train.batch_size} must be a multiple of {least}, which is "
                f"{named_axes('batch')} × train.microbatches={train.microbatches}"
            )
        tokens = rows // shards("batch") * seq_len
        check_divides("heads", tokens, f"a device's {tokens} tokens (data.seq_len={seq_len})")
        if config.moe and isinstance(config.model, Sparse):
            config.moe.check_mesh()
            _check_expert_kernel(config.model, config.moe.kernel, train.dtype)
        calls = config.model.attention_calls(rows, seq_len, train.dtype)
        try:
            for call in calls:
                resolve_backend(train.attention, call)
        except ValueError as error:
            raise UserError(f"train.attention: {error}; use auto") from None
    return calls


def _check_expert_kernel(model: Sparse, name: str, dtype: str) -> None:
    try:
        for k, n in model.expert_shapes():
            grouped_matmul.resolve_backend(name, k=k, n=n, dtype=dtype)
    except ValueError as error:
        raise UserError(f"moe.kernel: {error}; use auto") from None


def build_step(
    config: Config,
    mesh: Mesh,
    *,
    model: MakeModel | None = None,
    objective: Objective | RelativeObjective | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> Step:
    """The step that `config` describes, with any of its parts replaced.

    `config` must have `train.steps` and `model.vocab_size`, as that of an open run does. With
    `train.attention=auto` the back end is the first that is eligible.

    Args:
      model: builds the model from `nnx.Rngs`. It is only ever traced, and `lora` is added.
      optimizer: an Optax transformation at the peak rate. Clipping and the schedule are added.
    """
    if config.train.steps is None or config.model.vocab_size is None:
        raise UserError("set train.steps and model.vocab_size, or take the config of an open run")
    check_layout(config, mesh)
    optimizer = optimizer or config.optimizer.build()
    objective = objective or _OBJECTIVES[config.train.objective](config)
    blueprint = build_blueprint(
        config, mesh, model, optimizer, isinstance(objective, RelativeObjective)
    )
    loss = Loss(blueprint, objective, config.train, config.moe or MoeConfig())
    schedule = partial(config.schedule.factor, steps=config.train.steps)
    update = Update(optimizer, config.optimizer.lr, schedule, config.optimizer.clip_norm)
    return Step(loss, update, mesh, config.run.seed)


def build_blueprint(
    config: Config,
    mesh: Mesh,
    model: MakeModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
    keeps_reference: bool = False,
) -> Blueprint:
    """The model with its adapters, and which of its weights are trained."""

    def adapted(rngs: nnx.Rngs) -> nnx.Module:
        built = (model or config.model.build)(rngs)
        return config.lora.attach(built, rngs) if config.lora else built

    def freeze(paths: list[str]) -> set[str]:
        frozen = select(config.train.freeze, paths, "train.freeze")
        return frozen | (config.lora.frozen(paths) if config.lora else set())

    blueprint = Blueprint(adapted, optimizer or optax.identity(), mesh, freeze, keeps_reference)
    if not blueprint.shapes.params:
        raise UserError("train.freeze leaves no weight to train; take a pattern out")
    return blueprint
