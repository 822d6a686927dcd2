"""The teacher's config under a run's layout."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jax.sharding import Mesh

from jaxtrain.config.schema import Config, amend
from jaxtrain.config.validate import Layout, check_layout
from jaxtrain.core.errors import UserError
from jaxtrain.parallel.token_dispatch import MoeConfig
from jaxtrain.training.memory import MemoryConfig


def as_run(config: Config) -> Config:
    """`config` with the teacher as its model.

    Its matrices are kept in the compute dtype: the run's first, which is its own `train.dtype`.
    """
    own = config.teacher
    assert own is not None
    dtype = config.train.dtype if own.train.dtype == "auto" else own.train.dtype
    sections = {name: getattr(own, name) for name in ("model", "lora", "precision")}
    sections |= {"memory": MemoryConfig(zero=config.memory.zero), "averaging": None}
    sections |= {"moe": config.moe or own.moe or MoeConfig()}
    return amend(
        config.with_teacher(None).model_copy(update=sections),
        model={"mtp_loss": 0.0} if getattr(own.model, "mtp_layers", 0) else {},
        data={"new_token_ids": own.data.new_token_ids},
        train={"freeze": own.train.freeze},
        pipeline={"layers": None},
        precision={"weights": dtype, "matmul": None},
    )


def teachers_layout(config: Config, mesh: Mesh) -> Layout:
    """How the teacher runs: as the student does, but for kernels that do not take its shapes."""
    own = as_run(config)
    with suppress(UserError):
        return check_layout(own, mesh)
    kernels = dict.fromkeys(("attention", "linear_attention", "cross_entropy"), "auto")
    with blamed_on_teacher(config):
        return check_layout(amend(own, train=kernels, moe={"kernel": "auto"}), mesh)


@contextmanager
def blamed_on_teacher(config: Config) -> Iterator[None]:
    """Says that a refusal is of the teacher, whose keys have the names of the student's."""
    try:
        yield
    except UserError as error:
        name = f"distill.teacher={config.distill.teacher}" if config.distill else "the teacher"
        raise UserError(f"{name}: {error}") from None
