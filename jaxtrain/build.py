"""From a config to a training step, with no data and no real devices."""

from functools import partial

import jax
import optax
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.errors import UserError
from jaxtrain.objectives import OBJECTIVES, Objective
from jaxtrain.parallel.rules import check_divides, shards
from jaxtrain.train.gradients import Loss
from jaxtrain.train.state import Blueprint, MakeModel
from jaxtrain.train.step import Step
from jaxtrain.train.update import Update
from kernels_pallas.attention import Call, resolve_backend


def check_layout(config: Config, mesh: Mesh) -> Call:
    """Refuses a mesh or a back end that does not fit, and gives each device's attention call."""
    train, rows, seq_len = config.train, config.train.microbatch_size, config.data.seq_len
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        config.model.check_mesh()
        if rows % shards("batch"):
            least = shards("batch") * train.microbatches
            raise UserError(
                f"train.batch_size={train.batch_size} must be a multiple of {least}, which is "
                f"mesh.data={mesh.shape['data']} × mesh.fsdp={mesh.shape['fsdp']} × "
                f"train.microbatches={train.microbatches}"
            )
        tokens = rows // shards("batch") * seq_len
        check_divides("heads", tokens, f"a device's {tokens} tokens (data.seq_len={seq_len})")
        call = config.model.attention_call(rows, seq_len, train.dtype)
        try:
            resolve_backend(train.attention, call)
        except ValueError as error:
            raise UserError(f"train.attention: {error}; use auto") from None
    return call


def build_step(
    config: Config,
    mesh: Mesh,
    *,
    model: MakeModel | None = None,
    objective: Objective | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> Step:
    """The step that `config` describes, with any of its parts replaced.

    `config` must have `train.steps` and `model.vocab_size`, as that of an open run does. With
    `train.attention=auto` the back end is the first that is eligible.

    Args:
      model: builds the model from `nnx.Rngs`. It is only ever traced.
      optimizer: an Optax transformation at the peak rate. Clipping and the schedule are added.
    """
    if config.train.steps is None or config.model.vocab_size is None:
        raise UserError("set train.steps and model.vocab_size, or take the config of an open run")
    check_layout(config, mesh)
    optimizer = optimizer or config.optimizer.build()
    blueprint = Blueprint(model or config.model.build, optimizer, mesh)
    loss = Loss(blueprint, objective or OBJECTIVES[config.train.objective], config.train)
    schedule = partial(config.schedule.factor, steps=config.train.steps)
    update = Update(optimizer, config.optimizer.lr, schedule, config.optimizer.clip_norm)
    return Step(loss, update, mesh, config.run.seed)
