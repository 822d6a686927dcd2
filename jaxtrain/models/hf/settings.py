"""Two-way translations between the keys of our `model` section and those of a `config.json`."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import ValidationError

from jaxtrain.core.errors import either
from jaxtrain.core.section import Section
from jaxtrain.core.types import Json

FULL, SLIDING = "full_attention", "sliding_attention"

# The first spelling of each is the one that is written.
_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    "quick_gelu": ("quick_gelu",),
    "relu": ("relu",),
    "relu2": ("relu2",),
}


class Unsupported(Exception):
    """A setting that the other side cannot express. The message names it."""


def first_fault(error: ValidationError, section: str) -> str:
    """Words for what is wrong with a section that was read from a model's files."""
    fault = error.errors()[0]
    key = ".".join(map(str, (section, *fault["loc"])))
    found = f"; found {fault['input']!r:.80}" if fault["loc"] else ""
    return f"a bad {key}: {fault['msg'].removeprefix('Value error, ')}{found}"


class Setting(Protocol):
    def read(self, theirs: Json, ours: Json) -> None:
        """Pops its keys from `theirs`, a `config.json`, and sets ours from them."""

    def write(self, config: Any) -> Json:
        """Its keys of `config.json`. `config` is the section of a family that has the setting."""


@dataclass(frozen=True)
class Same:
    """One value under two names. `default` is what transformers assumes if the key is absent."""

    ours: str
    theirs: str
    default: object = ...

    def read(self, theirs: Json, ours: Json) -> None:
        if (value := theirs.pop(self.theirs, self.default)) is ...:
            raise Unsupported(f"{self.theirs} is missing")
        if isinstance(value, str):
            raise Unsupported(f"{self.theirs}={value!r:.80} is text; take its quotes away")
        ours[self.ours] = value

    def write(self, config: Section) -> Json:
        return {self.theirs: getattr(config, self.ours)}


@dataclass(frozen=True)
class Dropout(Same):
    """A dropout rate of theirs, which is read into `ours` and `also`, and written from `ours`."""

    default: float = 0.0
    also: tuple[str, ...] = ()

    def read(self, theirs: Json, ours: Json) -> None:
        ours |= dict.fromkeys((self.ours, *self.also), theirs.pop(self.theirs, self.default) or 0.0)


@dataclass(frozen=True)
class Only:
    """A key of theirs of which we support only one value, its default."""

    theirs: str
    value: object

    def read(self, theirs: Json, ours: Json) -> None:
        if (found := theirs.pop(self.theirs, self.value)) != self.value:
            raise Unsupported(f"{self.theirs}={found!r:.80} is not supported, only {self.value!r}")

    def write(self, config: Section) -> Json:
        return {self.theirs: self.value}


@dataclass(frozen=True)
class Nonlinearity:
    theirs: str
    default: str
    ours: str = "activation"

    def read(self, theirs: Json, ours: Json) -> None:
        found = theirs.pop(self.theirs, self.default)
        if not (meanings := [name for name, names in _ACTIVATIONS.items() if found in names]):
            known = either(name for names in _ACTIVATIONS.values() for name in names)
            raise Unsupported(f"{self.theirs}={found!r:.80} is not supported, only {known}")
        ours[self.ours] = meanings[0]

    def write(self, config: Section) -> Json:
        names = _ACTIVATIONS[getattr(config, self.ours)]
        return {self.theirs: self.default if self.default in names else names[0]}


class Assumed:
    """Keys of ours that their file lacks, with the values that transformers acts on."""

    def __init__(self, **values: object) -> None:
        self._values = values

    def read(self, theirs: Json, ours: Json) -> None:
        ours |= self._values

    def write(self, config: Section) -> Json:
        return {}


class Fixed(Assumed):
    """Keys of ours for which their architecture allows only one value."""

    def write(self, config: Section) -> Json:
        for key, value in self._values.items():
            if (found := getattr(config, key)) != value:
                raise Unsupported(f"model.{key}={json.dumps(found)}, only {json.dumps(value)}")
        return {}


def pop_layers(
    theirs: Json, ours: Json, wanted: str, other: str, key: str = "layer_types"
) -> list[int] | None:
    """Pops a list of the layers' kinds, if there is one, and gives those of the `wanted` kind."""
    if (kinds := theirs.pop(key, None)) is None:
        return None
    if len(kinds) != ours["layers"] or {*kinds} - {wanted, other}:
        raise Unsupported(f"{key} must have {wanted} or {other} for each layer")
    return [layer for layer, kind in enumerate(kinds) if kind == wanted]
