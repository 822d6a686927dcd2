"""Settles each kernel's back end that the config leaves open, by trying it on this device."""

from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.config.schema import amend
from jaxtrain.errors import RunError
from jaxtrain.files import cache_dir
from jaxtrain.models.sparse import Sparse
from jaxtrain.parallel.hosts import from_primary
from kernels_pallas import cross_entropy, grouped_matmul, linear_attention
from kernels_pallas.attention import Call, choose_backend, eligible_backends


def attention_backend(config: Config, calls: list[Call], record: dict[str, Any]) -> dict[str, str]:
    """Back ends round differently, so a resumed run keeps the one that it had, if it can."""
    situation = f"{config.train.attention} on {jax.local_devices()[0].device_kind} for {calls}"
    if config.train.attention != "auto" or not calls:
        return {"backend": config.train.attention, "for": situation}
    earlier = record.get("attention")
    eligible = set.intersection(*({*eligible_backends(call)} for call in calls))
    if earlier and earlier["for"] == situation and earlier["backend"] in eligible:
        return dict(earlier)
    try:
        return {"backend": choose_backend(calls, cache_dir() / "kernels"), "for": situation}
    except RuntimeError as error:
        raise RunError(f"{error}; name a back end with train.attention") from error


def with_checked_backends(config: Config, mesh: Mesh) -> Config:
    """Any other "auto" that disagrees with the reference becomes "portable", on every process."""
    if not config.is_decoder:
        return config
    for section, keys in from_primary(partial(_check, config, mesh)).items():
        config = amend(config, section, **keys)
    return config


def _check(config: Config, mesh: Mesh) -> dict[str, dict[str, str]]:
    model, train, dtype = config.decoder, config.train, config.train.dtype
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        rows = model.own_vocabulary()
        experts = model.expert_shapes() if isinstance(model, Sparse) else []
    found: dict[str, dict[str, str]] = {"train": {}}
    if train.cross_entropy == "auto":
        cap = getattr(model, "logit_cap", None)
        name = cross_entropy.check_backend(dim=model.dim, rows=rows, dtype=dtype, soft_cap=cap)
        found["train"]["cross_entropy"] = name
    for layer in dict.fromkeys(model.recurrences()) if train.linear_attention == "auto" else ():
        if linear_attention.check_backend(**layer.kernel_shape(), dtype=dtype) != "auto":
            found["train"]["linear_attention"] = "portable"
    if config.moe and config.moe.kernel == "auto":
        found["moe"] = {"kernel": grouped_matmul.check_backend(experts, dtype)}
    return found
