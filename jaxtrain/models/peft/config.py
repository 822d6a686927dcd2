"""PEFT's `adapter_config.json`. Each field is honoured, known to have no bearing, or refused."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.section import BelowOne, Natural, Positive, Text
from jaxtrain.models.sizes import Rank

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Value = TypeVar("Value")

# These record where the file came from, or only matter beside a field that is refused. PEFT itself
# corrects `fan_in_fan_out` by each layer's class.
_INERT = (
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config"),
    *("astra_config", "lora_ga_config"),
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")
"""The initialisations that change neither the base model nor what is trained."""
_MERGE = "merge the adapter with PEFT's merge_and_unload, and load that model"


def _checked_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return pattern


Regex = Annotated[str, AfterValidator(_checked_regex)]
Part = Annotated[Regex, AfterValidator(lambda part: _checked_regex(f"({part})")[1:-1])]
"""A regular expression that goes inside another, where it may set no global flag."""


class PeftConfig(BaseModel):
    """The fields of PEFT's `LoraConfig` that are honoured, with its defaults and its rules."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True, allow_inf_nan=False)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_CLS"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Rank = 8
    lora_alpha: Positive = 8
    rank_pattern: dict[Part, Rank] | None = None
    alpha_pattern: dict[Part, Positive] | None = None
    lora_dropout: BelowOne = 0
    use_rslora: bool = False
    use_dora: bool = False
    target_modules: Regex | list[Text]
    exclude_modules: Regex | list[Text] | None = None
    layers_to_transform: Natural | list[Natural] | None = None
    layers_pattern: Part | list[Part] | None = None
    modules_to_save: list[Part] | None = None
    bias: Literal["none", "all", "lora_only"] = "none"
    trainable_token_indices: list[Natural] | dict[Text, list[Natural]] | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True

    @classmethod
    def read(cls, folder: Repository) -> Self:
        if (fields := folder.read_json(CONFIG)) is None:
            raise UserError(f"{folder.name} has no {CONFIG}; name an adapter that PEFT can load")
        where = f"{CONFIG} of {folder.name}"
        try:
            config = cls.model_validate(fields)
        except ValidationError as error:
            key, cause = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
            found = f"{key}={fields[key]!r:.80}" if key in fields else f"no {key}"
            cause = cause.removeprefix("Value error, ").replace("Input", "it", 1)
            raise UserError(f"{where} has {found}, which is not supported: {cause}") from None
        if (init := config.init_lora_weights) not in _PLAIN_INITS:
            raise UserError(
                f"{where} has init_lora_weights={init!r:.80}, which changes the base model or how "
                "it trains; save it as plain LoRA with PEFT's "
                f"path_initial_model_for_weight_conversion, or {_MERGE}"
            )
        for key, value in (config.model_extra or {}).items():
            if value and key not in _INERT:
                raise UserError(
                    f"{where} has {key:.80}={value!r:.80}, which is not supported; {_MERGE}"
                )
        return config

    @property
    def has_score_head(self) -> bool:
        """Whether it is a classifier's, whose head PEFT saves whether or not that is listed."""
        return self.task_type == "SEQ_CLS"

    def targets(self, module: str, is_linear: bool) -> bool:
        """Whether a module has an adapter. `is_linear` says whether "all-linear" takes it."""
        saved = (re.match(rf"(.*\.)?({m})($|\.)", module) for m in self.modules_to_save or ())
        if any(saved) or _matches(self.exclude_modules or [], module):
            return False
        if isinstance(targets := self.target_modules, str):
            if targets.lower() != "all-linear":
                return _matches(targets, module)
            return is_linear
        return module in targets or (_matches(targets, module) and self._is_in_layers(module))

    def saves(self, tensor: str) -> bool:
        """Whether a tensor is in one of `modules_to_save`."""
        saved = [*(self.modules_to_save or ()), *(["score"] if self.has_score_head else [])]
        return any(f".{module}." in f".{tensor}" for module in saved)

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern or {}, module, self.r)

    def alpha(self, module: str) -> float:
        return float(_by_pattern(self.alpha_pattern or {}, module, self.lora_alpha))

    def tokens(self, module: str, is_embedding: bool) -> list[int]:
        """The ids whose rows of this table are trained."""
        if not isinstance(given := self.trainable_token_indices or [], dict):
            return given if is_embedding else []
        return next((ids for name, ids in given.items() if _matches([name], module)), [])

    def _is_in_layers(self, module: str) -> bool:
        if (layers := self.layers_to_transform) in (None, []):
            return True
        names = self.layers_pattern or r"[^.]*"
        patterns = [names] if isinstance(names, str) else names
        found = (re.search(rf"(?:^|\.)(?:{name})\.(?P<at>\d+)\.", module) for name in patterns)
        layer = next((int(match["at"]) for match in found if match), None)
        return layer in (layers if isinstance(layers, list) else [layers])


def _matches(names: str | list[str], module: str) -> bool:
    """One text is a regular expression for the whole name, and a list has its last parts."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(values: Mapping[str, Value], module: str, default: Value) -> Value:
    return next((v for k, v in values.items() if re.match(rf"(.*\.)?({k})$", module)), default)
