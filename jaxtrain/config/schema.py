"""The config's sections together. Each is defined beside the code that it configures."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

import jax
from jax.sharding import Mesh
from pydantic import Field, PrivateAttr, model_validator
from pydantic.fields import FieldInfo

from jaxtrain.checkpoint.config import CheckpointConfig
from jaxtrain.config.tree import Tree
from jaxtrain.core.errors import UserError
from jaxtrain.core.section import Natural, Section, Text
from jaxtrain.data.config import DataConfig
from jaxtrain.models.families.base import Family
from jaxtrain.models.families.moe import MoeFamily
from jaxtrain.models.lora import LoraConfig
from jaxtrain.models.precision_config import PrecisionConfig
from jaxtrain.models.registry import ModelConfig
from jaxtrain.monitor.config import FaultsConfig, LogConfig, ProfileConfig
from jaxtrain.optim import OptimizerConfig, ScheduleConfig
from jaxtrain.optim.averaging import EmaConfig, SwaConfig
from jaxtrain.parallel.mesh import MeshConfig
from jaxtrain.parallel.token_dispatch import MoeConfig
from jaxtrain.training.config import TrainConfig
from jaxtrain.training.divergence import RollbackConfig
from jaxtrain.training.eval_config import EvalConfig, SampleConfig
from jaxtrain.training.grpo_config import GrpoConfig
from jaxtrain.training.islands.config import DemoConfig, DilocoConfig, Int8Config
from jaxtrain.training.memory import MemoryConfig
from jaxtrain.training.objectives.distill import DistillConfig
from jaxtrain.training.objectives.dpo import DpoConfig
from jaxtrain.training.objectives.kto import KtoConfig
from jaxtrain.training.objectives.orpo import OrpoConfig
from jaxtrain.training.objectives.registry import POST_TRAINING
from jaxtrain.training.objectives.reward import RewardModelConfig
from jaxtrain.training.objectives.simpo import SimpoConfig
from jaxtrain.training.pipeline.config import PipelineConfig
from jaxtrain.training.rl.defaults import with_rl_defaults


class RunConfig(Section):
    dir: Text = "runs/run"
    """The run folder. By default `runs/` and the file's name; in a run's own config, its folder."""
    seed: Natural = 0
    """The seed of the initial weights, the data order and dropout."""
    start_from: Text | None = None
    """Another run, or `RUN/checkpoints/STEP`, whose state and step a new run continues from."""


@dataclasses.dataclass
class _Provenance:
    """Where values came from. It is ignored when two configs are compared."""

    of_pretrained: set[tuple[str, str]] = dataclasses.field(default_factory=set, compare=False)


class Config(Section):
    """A validated, immutable config, with an attribute for each [section](config.md).

    `load_config` makes one. An optional section that was left out, such as `lora`, is None.

    Example:
      >>> import jaxtrain
      >>> config = jaxtrain.load_config("quickstart", ["train.batch_size=4"])
      >>> config.train.batch_size, config.model.family, config.lora
      (4, 'llama', None)
    """

    run: RunConfig
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    mesh: MeshConfig
    pipeline: PipelineConfig
    memory: MemoryConfig
    precision: PrecisionConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    log: LogConfig
    faults: FaultsConfig
    averaging: EmaConfig | SwaConfig | None = Field(None, discriminator="name")
    islands: DilocoConfig | DemoConfig | Int8Config | None = Field(None, discriminator="name")
    rollback: RollbackConfig | None = None
    moe: MoeConfig | None = None
    lora: LoraConfig | None = None
    dpo: DpoConfig | None = None
    kto: KtoConfig | None = None
    orpo: OrpoConfig | None = None
    simpo: SimpoConfig | None = None
    reward: RewardModelConfig | None = None
    distill: DistillConfig | None = None
    grpo: GrpoConfig | None = None
    sample: SampleConfig | None = None
    profile: ProfileConfig | None = None
    _provenance: _Provenance = PrivateAttr(default_factory=_Provenance)
    _teacher: "Config | None" = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _default_sections(cls, tree: Tree) -> Tree:
        """Fills in a required section that is absent, and the variant of one that names none."""
        tree = dict(tree)
        objective = train.get("objective") if isinstance(train := tree.get("train"), dict) else None
        for name, field in cls.model_fields.items():
            is_required = field.is_required() or (name == objective and name in POST_TRAINING)
            if is_required and tree.get(name) is None:
                tree[name] = {}
            if isinstance(tag := field.discriminator, str) and isinstance(tree.get(name), dict):
                first = variants(name)[0].model_fields[tag].default
                is_custom = name in ("model", "optimizer") and "factory" in tree[name]
                tree[name] = {tag: "custom" if is_custom else first} | tree[name]
        return with_rl_defaults(tree) if objective == "grpo" else tree

    @model_validator(mode="after")
    def _derive_defaults(self) -> Self:
        self.train.settle_sequences(self.grpo.group_size if self.grpo else 1)
        if self.distill and self.distill.is_mixed and "pack" not in self.data.model_fields_set:
            object.__setattr__(self.data, "pack", False)
        if isinstance(self.model, MoeFamily):
            self.fill(moe=MoeConfig())
        if isinstance(self.model, Family):
            self.model.fill(head="score" if self.train.objective == "reward" else None)
            self._settle_positions(self.model)
        return self

    @property
    def keys_of_pretrained(self) -> set[tuple[str, str]]:
        """The section and the name of each key that `model.pretrained` gave, and not the user."""
        return self._provenance.of_pretrained

    @property
    def is_decoder(self) -> bool:
        """Whether the model is one of the built-in language model families."""
        return isinstance(self.model, Family)

    @property
    def decoder(self) -> Family:
        """`model`, for work that needs a built-in language model family."""
        if not isinstance(self.model, Family):
            raise UserError(
                f"this is for built-in language models, and not model.family={self.model.family}"
            )
        return self.model

    @property
    def pretrained(self) -> str | None:
        """`model.pretrained`, or None for a model that has no such key."""
        return getattr(self.model, "pretrained", None)

    @property
    def lora_init(self) -> str | None:
        """`lora.init`, or None for a config that has no such section."""
        return self.lora.init if self.lora else None

    @property
    def has_built_in_loss(self) -> bool:
        """Whether both the model and `train.objective` are built in."""
        return self.is_decoder and self.train.objective == self.train.text_objective

    @property
    def teacher(self) -> "Config | None":
        """The own config of the model that `distill.teacher` names, once that has been opened."""
        return self._teacher

    def with_teacher(self, teacher: "Config | None") -> "Config":
        config = self.model_copy()
        config._teacher = teacher
        return config

    def is_pipelined(self, ranks: int) -> bool:
        """Whether it needs a pipeline. On one rank, the default is plain gradient accumulation."""
        return ranks != 1 or self.pipeline != PipelineConfig()

    def build_mesh(self, devices: Sequence[jax.Device]) -> Mesh:
        """The device mesh of the `mesh` section, with an outer axis for any islands."""
        return self.mesh.build(devices, self.islands.count if self.islands else None)

    def with_dtype(self, has_bfloat16: bool) -> "Config":
        """This config with `train.dtype=auto` resolved for a kind of device.

        A user's own model stays in float32, since nothing says that its code is right in 16 bits.
        """
        if self.train.dtype != "auto":
            return self
        is_mixed = has_bfloat16 and self.model.family != "custom"
        return amend(self, train={"dtype": "bfloat16" if is_mixed else "float32"})

    def _settle_positions(self, model: Family) -> None:
        length = self.data.seq_len
        if "seq_len" not in self.data.model_fields_set and model.max_positions:
            length = min(length, model.max_positions)
            object.__setattr__(self.data, "seq_len", length)  # It still counts as not given.
        model.fill(max_positions=length)
        if model.learns_positions and length > (model.max_positions or length):
            raise ValueError(
                f"data.seq_len={length} is beyond the {model.max_positions} positions that this "
                f"{model.family} has; lower it"
            )


def variants(section: str) -> list[type[Section]]:
    """A section's classes, the default one first."""
    annotation: Any = Config.model_fields[section].annotation
    return [c for c in get_args(annotation) or [annotation] if c and issubclass(c, Section)]


def inner_section(field: FieldInfo) -> type[Section] | None:
    """The class of a key that is itself an optional section."""
    classes = (c for c in get_args(field.annotation) if isinstance(c, type))
    return next((c for c in classes if issubclass(c, Section)), None)


def amend(config: Config, **sections: Mapping[str, object]) -> Config:
    """`config` with derived values for some keys of each named section. They are not validated."""
    new = {name: getattr(config, name).model_copy(update=keys) for name, keys in sections.items()}
    return config.model_copy(update=new)
