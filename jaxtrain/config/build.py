"""From a config to a training step, with no data and no real devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import optax
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxtrain.config.objective import check_mtp, needs_reference, objective_of
from jaxtrain.config.prefixes import distinct_shares
from jaxtrain.config.schema import Config
from jaxtrain.config.teacher import as_run, teachers_layout
from jaxtrain.config.trained import frozen_weights, optimizer_of, scope_of, trained_rows
from jaxtrain.config.validate import check_layout, check_own_parts
from jaxtrain.core.errors import UserError
from jaxtrain.core.files import local_folder, user_path
from jaxtrain.core.patterns import Scope
from jaxtrain.core.types import PyTree
from jaxtrain.core.user_code import blamed_on, describe
from jaxtrain.models.custom import adopt, construct
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.frozen_blocks import mark_frozen
from jaxtrain.models.layers.weights import named_weights
from jaxtrain.models.new_tokens import unfreeze_rows
from jaxtrain.models.plain_module import blocks_of
from jaxtrain.models.precision_config import PrecisionConfig
from jaxtrain.models.vision.base import VisionConfig
from jaxtrain.optim.optimizers import AdamWConfig
from jaxtrain.parallel.disk_store import DiskStore
from jaxtrain.parallel.mesh import AXES, has_bfloat16
from jaxtrain.parallel.offload import HostStore
from jaxtrain.parallel.rules import ISLAND
from jaxtrain.parallel.sub_meshes import SubMeshes
from jaxtrain.training.abstract_state import AbstractState, MakeModel
from jaxtrain.training.islands.diloco import DilocoUpdate
from jaxtrain.training.islands.lockstep import DemoUpdate, Int8Update
from jaxtrain.training.islands.overlapped import OverlappedUpdate
from jaxtrain.training.loss import Loss
from jaxtrain.training.memory import MemoryConfig
from jaxtrain.training.objectives import TEACHER, Objective
from jaxtrain.training.objectives.functions import Joint, JointObjective, Mean
from jaxtrain.training.offload.layers import LayerOffloadEngine, LayerOffloadUpdate
from jaxtrain.training.offload.optimizer import OffloadedUpdate
from jaxtrain.training.pipeline.costs import plan_stages
from jaxtrain.training.pipeline.engine import PipelineEngine, PipelineUpdate
from jaxtrain.training.shared_prefixes import SharedPrefixEngine
from jaxtrain.training.spmd import SpmdEngine
from jaxtrain.training.step import Step
from jaxtrain.training.two_pass import TwoPassEngine
from jaxtrain.training.update import Update, UpdateRule
from jaxtrain.training.zeroth_order import ZerothOrderEngine


def build_step(
    config: Config,
    mesh: Mesh,
    *,
    model: MakeModel | None = None,
    objective: Callable[..., PyTree] | Mean | Joint | Objective | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> Step:
    """The training step that `config` describes, with any of its parts replaced.

    `config` must have `train.steps` and the sizes that follow from the data, as that of an open
    run does. With `train.attention=auto` the back end is the first that is eligible. A run
    also fits `train.microbatches` and `train.remat` to its memory; `auto` here is 1 and `none`.

    Args:
      model: builds the model from `nnx.Rngs`. It is only ever traced, and `lora` is added.
      objective: a function stands for `Mean` of it.
      optimizer: an Optax transformation at `optimizer.lr`. Clipping and the schedule are added.

    Example:
      >>> import jax
      >>> import jaxtrain
      >>> config = jaxtrain.load_config("quickstart", ["model.vocab_size=256"])
      >>> step = jaxtrain.build_step(config, config.build_mesh(jax.devices()[:1]))
      >>> step.shapes.params["embedding.table"].shape[0]
      256
    """
    if config.train.steps is None or getattr(config.model, "vocab_size", 1) is None:
        raise UserError("set train.steps and model.vocab_size, or take the config of an open run")
    if getattr(config.model, "mtp_layers", 0):
        check_mtp(config, objective_of(config, objective))
    step = assemble_step(config, mesh, model, objective, _optimizer(config, optimizer))
    if not step.shapes.params:
        raise UserError(
            "only the tower or the projector is to be trained, and the data has no picture; check "
            "data.train, or change train.freeze or lora.targets"
        )
    return step


def assemble_step(
    config: Config,
    mesh: Mesh,
    model: MakeModel | None,
    objective: object,
    optimizer: optax.GradientTransformation,
    blocks: Sequence[int] | None = None,
) -> Step:
    """`build_step` with this optimizer, whatever the config's is, and perhaps only some blocks."""
    if model and (getattr(config.model, "factory", None) or isinstance(config.model, VisionConfig)):
        raise UserError("the program gives its own model; set model={family: custom}")
    config = config.with_dtype(has_bfloat16(mesh))
    execution = check_layout(config, mesh).execution
    train, objective = config.train, objective_of(config, objective)
    config = config if TEACHER in objective.frozen_models else config.with_teacher(None)
    taught = teachers_layout(config, mesh).execution if config.teacher else None
    abstract = build_abstract_state(config, mesh, model, optimizer, needs_reference(objective))
    abstract = abstract.with_blocks(blocks) if blocks else abstract
    check_own_parts(config, mesh, abstract, objective)
    seed = config.run.seed
    loss = Loss(abstract, objective, execution, train.sequences, train.microbatch_count, seed)
    if abstract.teacher and taught:
        loss = replace(loss, teacher=replace(loss, abstract=abstract.teacher, execution=taught))
    rule = _rule(config, loss, optimizer)
    if config.memory.stream != "none":
        return Step(LayerOffloadUpdate(rule, _layer_offload(config, loss, mesh)))
    if config.is_pipelined(mesh.shape["pipeline"]):
        return Step(PipelineUpdate(rule, _pipeline(config, loss, mesh)))
    return Step(_update(config, rule, _spmd(config, loss, mesh)))


def _spmd(config: Config, loss: Loss, mesh: Mesh) -> SpmdEngine:
    is_joint = isinstance(loss.objective, JointObjective)
    engine = TwoPassEngine(loss, mesh) if is_joint else SpmdEngine(loss, mesh)
    if config.optimizer.name == "zo_sgd":
        return ZerothOrderEngine(engine, config.optimizer.perturbation)
    if shares := distinct_shares(config, loss, mesh):
        return SharedPrefixEngine(loss, mesh, shares)
    return engine


def _pipeline(config: Config, loss: Loss, mesh: Mesh) -> PipelineEngine:
    pipeline, ranks = config.pipeline, mesh.shape["pipeline"]
    plan = plan_stages(
        loss.abstract, pipeline, ranks, config.train, config.data.seq_len, config.data.patches
    )
    lane_axes = ("data", "fsdp") if pipeline.keep_gathered else ("data",)
    return PipelineEngine(loss, SubMeshes(mesh, lane_axes), plan)


def _layer_offload(config: Config, loss: Loss, mesh: Mesh) -> LayerOffloadEngine:
    memory = config.memory
    folder = local_folder("memory.dir", memory.dir) if memory.dir else user_path(config.run.dir)
    store = DiskStore(folder) if memory.stream == "disk" else HostStore()
    return LayerOffloadEngine(loss, SubMeshes(mesh, ()), store, memory.layers or 1)


def _update(config: Config, rule: UpdateRule, engine: SpmdEngine) -> Update:
    if not (islands := config.islands):
        is_offloaded = config.memory.offload_optimizer > 0
        return OffloadedUpdate(rule, engine) if is_offloaded else Update(rule, engine)
    if engine.mesh.shape.get(ISLAND) != islands.count:
        raise UserError("islands need the mesh of an open run, or of config.build_mesh")
    if islands.name == "diloco":
        kind = OverlappedUpdate if islands.overlap else DilocoUpdate
        return kind(rule, engine, islands, config.train.steps or 0)
    return DemoUpdate(rule, engine, islands) if islands.name == "demo" else Int8Update(rule, engine)


def _rule(config: Config, loss: Loss, optimizer: optax.GradientTransformation) -> UpdateRule:
    steps, scale = config.train.steps or 0, config.schedule.for_batch(config.train.batch_size)

    def schedule(step: jax.Array) -> jax.Array:
        return scale * config.schedule.factor(step, steps)

    section, averaging = config.optimizer, config.averaging.share if config.averaging else None
    return UpdateRule(loss, optimizer, section.lr, schedule, section.clip_norm, averaging)


def _optimizer(config: Config, given: object) -> optax.GradientTransformation:
    section = config.optimizer
    if given is None and section.name != "custom":
        return optimizer_of(config)
    if given is not None and section != AdamWConfig(lr=section.lr, clip_norm=section.clip_norm):
        raise UserError(
            "the program gives its own optimizer; of that section, set only lr and clip_norm"
        )
    if not isinstance(own := given or optimizer_of(config), optax.GradientTransformation):
        raise UserError(f"optimizer= must be an Optax transformation; found {describe(own)}")
    blamed = map(blamed_on("the optimizer"), optax.with_extra_args_support(own))
    return optax.GradientTransformationExtraArgs(*blamed)


def build_abstract_state(
    config: Config,
    mesh: Mesh,
    model: MakeModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
    keeps_reference: bool = False,
) -> AbstractState:
    """The model with its adapters, and which of its weights are trained."""
    config = config.with_dtype(has_bfloat16(mesh))
    is_built_in, new_ids = model is None and config.is_decoder, config.data.new_token_ids
    scope, freeze = scope_of(config), partial(frozen_weights, config)

    def adapted(rngs: nnx.Rngs) -> nnx.Module:
        make = model or config.model.build
        built = make(rngs) if is_built_in else construct(make, rngs)
        adopt(built, config.train.dtype)
        built = config.lora.attach(built, rngs, scope) if config.lora else built
        if new_ids and (rows := trained_rows(config)):
            unfreeze_rows(built, rows, freeze(list(named_weights(built))))
        if (config.train.scan or config.train.chunk) and (config.train.freeze or config.lora):
            mark_frozen(blocks_of(built), frozen := freeze(list(named_weights(built))))
            if isinstance(built, Decoder) and built.tower:
                mark_frozen(built.tower.layers, frozen, "tower.layers")
        if config.precision == PrecisionConfig():
            return built
        return config.precision.apply(built, freeze(list(named_weights(built))), scope)

    optimizer = optimizer or optax.identity()
    teacher = build_abstract_state(as_run(config), mesh) if config.teacher else None
    keeps = keeps_reference, config.memory, bool(config.averaging), teacher
    abstract = AbstractState(adapted, optimizer, mesh, freeze, *keeps)
    # A model of which only the projector was trained may still be used on text.
    if not abstract.shapes.params and scope is not Scope.IDLE_TOWER:
        if config.train.freeze:
            raise UserError("train.freeze leaves no weight to train; take a pattern out")
        raise UserError("the model has no nnx.Param to train")
    return abstract


def unsharded_state(
    config: Config,
    optimizer: optax.GradientTransformation | None = None,
    keeps_reference: bool = False,
) -> AbstractState:
    """`build_abstract_state` for one abstract device, which needs no back end of JAX's."""
    mesh: PyTree = AbstractMesh((1,) * len(AXES), AXES, (AxisType.Auto,) * len(AXES))
    plain = config.model_copy(update={"memory": MemoryConfig()})
    return build_abstract_state(plain, mesh, None, optimizer, keeps_reference)
