"""Imports the user's own code by the path that a config gives, and reports its failures."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import user_path
from jaxtrain.core.section import Section
from jaxtrain.core.types import Json

_PATH = re.compile(r"([^\x00]+\.py|\w+(\.\w+)*):\w+(\.\w+)*")
_MISTAKES = (TypeError, ValueError, LookupError, AttributeError, AssertionError, NameError, OSError)
_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(inspect.__file__).parent), "<")
_importing = ContextVar("importing", default=False)

BUILTIN_METRICS = {
    *("step", "loss", "lr", "grad_norm", "skipped", "tokens", "flops", "tflops", "mfu"),
    *("step_seconds", "tokens_per_second", "expert_load", "max_load", "dropped_tokens"),
}
"""The metrics whose meaning the run relies on, which the user's code may not report."""


def is_import_path(text: str) -> bool:
    return _PATH.fullmatch(text) is not None


def is_in_program(path: str) -> bool:
    """Whether `path` names a part of the running program, which no other process can import."""
    source = path.rpartition(":")[0]
    is_made_here = source in sys.modules and not hasattr(sys.modules[source], "__file__")
    return source == "__main__" or is_made_here


def _check_path(text: str) -> str:
    if not is_import_path(text):
        raise ValueError(f"must be like package.module:name or file.py:name; found {text!r:.80}")
    return text


ImportPath = Annotated[str, AfterValidator(_check_path)]


class Factory(Section):
    """A factory and its arguments. In a config, a path alone stands for `{factory: path}`."""

    factory: ImportPath
    """The class or the function to call, as `file.py:name` or `package.module:name`."""
    args: Json | None = None
    """Its keyword arguments."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, tree: object) -> object:
        return {"factory": tree} if isinstance(tree, str) else tree


class _RunsOnImport(Exception):
    """A file that a config names starts a run. It may be the very script that began this one."""


def refuse_while_importing() -> None:
    """Keeps a script that its own config names from starting itself again and again."""
    if _importing.get():
        raise _RunsOnImport('it starts a run; put that under `if __name__ == "__main__":`')


def find(key: str, path: str) -> Any:
    """Imports what `path` names. As with `python -m`, the working directory is searched too."""
    source, _, name = path.rpartition(":")
    if "" not in sys.path:
        sys.path.append("")
    outside = _importing.set(True)
    try:
        found = (
            _from_file(user_path(source).resolve())
            if source.endswith(".py")
            else importlib.import_module(source)
        )
    except (ImportError, SyntaxError, _RunsOnImport, *_MISTAKES) as error:
        raise UserError(f"{key}={path} cannot be imported: {error}") from None
    finally:
        _importing.reset(outside)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            close = "".join(f"; did you mean {x}?" for x in get_close_matches(part, public, n=1))
            raise UserError(f"{key}={path}: {source} has no {part}{close}")
        found = getattr(found, part)
    return found


def call(key: str, path: str, *first: object, args: Json | None = None, **offered: object) -> Any:
    """Imports and calls what `path` names, with those of `offered` that it has parameters for."""
    if not callable(function := find(key, path)):
        raise UserError(f"{key}={path} is {describe(function)}, and not a class or a function")
    wanted = {name: value for name, value in offered.items() if takes(function, name)}
    with blamed_on(f"{key}={path}"):
        return function(*first, **wanted, **args or {})


def takes(function: Callable[..., object], name: str) -> bool:
    if isinstance(function, partial):
        return name not in function.keywords and takes(function.func, name)
    if isinstance(function, type):  # A module's metaclass hides its signature.
        function = function.__init__  # type: ignore[misc]
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # Some built-in ones have no signature.
        return False


@contextmanager
def blamed_on(what: str, given: Callable[[], str] = str) -> Iterator[None]:
    """Reports an error in the user's code with the user's own frames, and none of JAX's."""
    try:
        yield
    except _MISTAKES as error:
        raise UserError(f"{what} failed{given()}: {explained(error)}") from error


def explained(error: BaseException) -> str:
    """An error's type and first line, with the last of the user's own frames."""
    own = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if not f.filename.startswith(_LIBRARIES) and "-packages" not in f.filename
    ]
    where = "".join(f"\n  {f.filename}, line {f.lineno}: {f.line}" for f in own[-5:])
    cause = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {cause:.600}{where}"


def describe(value: object) -> str:
    """A value for an error message, with arrays as shapes: "{image: uint8[8, 28, 28]}"."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {describe(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(describe, value[:8]))})"
    return "None" if value is None else f"a {type(value).__name__}"


@cache
def _from_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"jaxtrain_user_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
