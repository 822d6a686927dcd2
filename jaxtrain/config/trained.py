"""Which of a model's weights a config trains."""

from collections.abc import Collection, Iterable, Sequence

import optax

from jaxtrain.config.schema import Config, amend
from jaxtrain.core.patterns import PROJECTOR, TEXT, TOWER, Scope, part_of, select
from jaxtrain.core.types import Json
from jaxtrain.models.pretrained import read_config
from jaxtrain.optim.groups import build_optimizer


def scope_of(config: Config) -> Scope:
    """How the config's patterns are read. Its data must have been prepared."""
    if not (config.is_decoder and config.decoder.vision):
        return Scope.PLAIN
    return Scope.TOWER if config.data.trains_on_pictures else Scope.IDLE_TOWER


def frozen_weights(config: Config, paths: Collection[str]) -> set[str]:
    """The weights that `train.freeze` and `lora` leave as they are, and an idle tower's."""
    scope = scope_of(config)
    frozen = select(config.train.freeze, paths, "train.freeze", scope)
    if config.data.new_token_ids:
        frozen = {path for path in frozen if ".token_adapter." not in path}
    if scope is Scope.IDLE_TOWER:
        frozen |= {path for path in paths if part_of(path) != TEXT}
    return frozen | (config.lora.frozen(paths, scope) if config.lora else set())


def trained_rows(config: Config) -> tuple[int, ...]:
    """The ids whose rows are trained even in a frozen table."""
    own = config.lora.tokens if config.lora else None
    return own or without_picture_token(config, config.data.new_token_ids)


def without_picture_token(config: Config, ids: Iterable[int]) -> tuple[int, ...]:
    """The ids but the one that a picture takes the place of: it is no input and no target."""
    vision = config.decoder.vision if config.is_decoder else None
    return tuple(each for each in ids if not vision or each != vision.token)


def optimizer_of(config: Config, traced: Sequence[Json] = ()) -> optax.GradientTransformation:
    """`build_optimizer` for the config's model."""
    return build_optimizer(config.optimizer, traced, scope_of(config))


def new_parts(config: Config) -> tuple[str, ...]:
    """Those of the tower and the projector that no pretrained model gives."""
    if not (config.is_decoder and (vision := (model := config.decoder).vision)):
        return ()
    if vision.pretrained:
        return (PROJECTOR,)
    is_given = model.pretrained and read_config(model.pretrained, model.ignore).vision
    return () if is_given else (TOWER, PROJECTOR)


def with_new_parts_trained(config: Config) -> Config:
    """The config with any new tower and projector in `lora.also_train`."""
    if not ((lora := config.lora) and (parts := new_parts(config))):
        return config
    if "also_train" not in lora.model_fields_set:
        config.keys_of_pretrained.add(("lora", "also_train"))
    return amend(config, lora={"also_train": tuple(dict.fromkeys((*lora.also_train, *parts)))})
