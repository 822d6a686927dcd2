"""Checks a model's tool calls against the tools' schemas, before anything is run."""

from collections.abc import Sequence

from jaxtrain.core.types import Json
from jaxtrain.data.chat.call_format import MalformedCall

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


class Schemas:
    """The parameters of some tools. Nested values are not looked into."""

    def __init__(self, tools: Sequence[Json]) -> None:
        self._parameters = {
            tool["function"]["name"]: _mapping(tool["function"].get("parameters")) for tool in tools
        }
        self._types = {
            name: {key: _types(each) for key, each in _mapping(own.get("properties")).items()}
            for name, own in self._parameters.items()
        }
        self.text_keys = {
            name: {key for key, kinds in own.items() if "string" in kinds}
            for name, own in self._types.items()
        }

    def check(self, name: str, arguments: Json) -> None:
        """Raises `MalformedCall` for an unknown tool, or a missing, unknown or wrong argument."""
        if name not in self._parameters:
            raise MalformedCall(
                f"there is no tool {name:.80}; use one of: {', '.join(self._types)}"
            )
        schema, types = self._parameters[name], self._types[name]
        required = schema.get("required")
        for key in required if isinstance(required, list) else ():
            if key not in arguments:
                raise MalformedCall(f"{name} needs the argument {key}")
        for key, value in arguments.items():
            if (
                key not in types
                and "properties" in schema
                and not schema.get("additionalProperties")
            ):
                raise MalformedCall(f"{name} has no argument {key:.80}")
            if (kinds := types.get(key)) and not any(type(value) in _TYPES[k] for k in kinds):
                raise MalformedCall(f"the argument {key} must be of type {' or '.join(kinds)}")


def _types(schema: object) -> list[str]:
    """The JSON types that a parameter takes, or none if they are not known."""
    given = _mapping(schema).get("type")
    kinds = [*map(str, given if isinstance(given, list) else [given])]
    kinds += ["null"] if _mapping(schema).get("nullable") else []
    return kinds if _TYPES.keys() >= {*kinds} else []


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}
