"""Logs a run's model, layout and kernels as it starts."""

import logging

from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.config.validate import check_layout
from jaxtrain.models.families.base import Family
from jaxtrain.models.peft.limits import why_no_adapter
from jaxtrain.parallel.hosts import is_primary
from jaxtrain.parallel.mesh import AXES, has_bfloat16
from jaxtrain.run.assets import is_exported_as_text
from jaxtrain.training.step import Step

log = logging.getLogger(__name__)


def describe_run(config: Config, mesh: Mesh, step: Step) -> None:
    train, device = config.train, mesh.devices.flat[0]
    family = config.model if isinstance(config.model, Family) else None
    _describe_model(config, step, family)
    layout = ", ".join(f"{axis} {mesh.shape[axis]}" for axis in AXES)
    if config.mesh.fold:
        layout += ", folded"
    if islands := config.islands:
        layout = f"{islands.count} island(s) under {islands.name}, each with {layout}"
    execution, calls = check_layout(config, mesh)
    how = "; linear attention" if family else ""
    if calls:
        how = f"; {train.attention} attention"
    if getattr(config.model, "attention_dropout", 0):
        how = "; no kernel, for model.attention_dropout, in attention"
    if mesh.shape["context"] > 1 and calls:
        layout += f", by {execution.context_strategy}"
    log.info("%d × %s (%s)%s", mesh.size, device.device_kind, layout, how)
    warmup = config.schedule.warmup_steps or 0
    if is_primary() and (config.schedule.offset or 0) + warmup > (train.steps or 0):
        log.warning(
            "the run ends within schedule.warmup_steps=%d, below its peak rate; unless it is to be "
            "made longer, set schedule.warmup_ratio instead",
            warmup,
        )
    if has_bfloat16(mesh) and train.dtype == "float32":
        log.info("train.dtype=bfloat16 is much faster on this device")


def _describe_model(config: Config, step: Step, family: Family | None) -> None:
    shapes, weights = step.shapes, step.shapes.params | step.shapes.frozen
    if family:  # A router's bias counts, as it does in a published model.
        weights = {
            k: v for k, v in shapes.weights.items() if k not in step.abstract.gradient_buffers
        }
    name = step.abstract.kind.__name__ if config.model.family == "custom" else config.model.family
    count, trained = (sum(w.size for w in of.values()) for of in (weights, shapes.params))
    share = f", of which {trained:,} are trained" if trained < count else ""
    if family and (active := round(sum(family.active_sizes(weights).values()))) < count:
        share = f" ({active:,} for each token){share}"
    dtypes = " and ".join(filter(None, (config.train.dtype, config.precision.matmul)))
    log.info("%s with %s parameters%s, in %s", name, f"{count:,}", share, dtypes)
    if not (family and is_primary()):
        return
    is_adapted = config.lora and family.pretrained
    exported = family.without_tower() if is_exported_as_text(config, is_trained=True) else family
    if reason := exported.why_not_exported():
        log.warning("this model will train, evaluate and generate, but not export: %s", reason)
    elif is_adapted and (reason := why_no_adapter(family, shapes.weights, shapes.params)):
        log.info("jaxtrain export --adapter will refuse this run: %s", reason)
    for caution in family.config_warnings(any(name in weights for name in shapes.buffers)):
        log.warning("%s", caution)
