"""Failures that one message explains, with no traceback."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache

failure_listeners: list[Callable[[int], None]] = []
"""Callbacks that get the exit code when this process fails, perhaps without the others."""
mirrored_urls: dict[str, str] = {}
"""The start of each path in the cache that stands for a URL, and the start of that URL."""
record_files: dict[str, str] = {}
"""Each file that stands for a program's records, one on a line, and the name of that argument."""


class RunError(Exception):
    """The run cannot go on, for a reason that the message gives."""

    exit_code: int = 1
    """The exit code that `exit_on_error` gives the process."""

    def __str__(self) -> str:
        return as_known(super().__str__())


class UserError(RunError):
    """A mistake in the config, the data or the call. The message names it and its fix."""

    exit_code: int = 2
    """The exit code that `exit_on_error` gives the process."""


class OtherRun(UserError):
    """The folder holds a run of other settings, data or first weights."""


class DoesNotFit(UserError):
    """No mesh fits the processes that an elastic run has left. A smaller number of them may."""

    exit_code = 3


class RolledBack(RunError):
    """The run diverged or is corrupt, and must be restarted from an earlier checkpoint."""

    exit_code = 75


class FaultyHost(RolledBack):
    """A host has corrupted data, and must be left out. Only its processes exit with this code."""

    exit_code = 76

    def __init__(self, message: str, is_here: bool) -> None:
        super().__init__(message)
        self.exit_code = FaultyHost.exit_code if is_here else RolledBack.exit_code


class Stopped(RunError):
    """A signal stopped the run, after a checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turns a `RunError` into its message and exit code, and Ctrl-C into exit code 130."""
    try:
        yield
    except (RolledBack, Stopped) as end:
        print(printable(f"{end}; the same command goes on from there"), file=sys.stderr)
        raise SystemExit(end.exit_code) from None
    except RunError as error:
        _fail(f"error: {printable(str(error))}", error.exit_code)
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def _fail(message: str, exit_code: int) -> None:
    print(message, file=sys.stderr)
    for listener in failure_listeners:
        listener(exit_code)
    raise SystemExit(exit_code) from None


def printable(text: str) -> str:
    """Escapes control characters, which a file's name or content could send to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in as_known(text))


def as_known(text: str) -> str:
    """The text with files as the user knows them: a fetched one by its URL, records by index."""
    for path, name in [*record_files.items()]:
        if path in text:
            line = rf"({re.escape(path)}), line (\d+)(, column \d+)?"
            text = re.sub(line, lambda at: f"{at[1]}[{int(at[2]) - 1}]", text).replace(path, name)
    for path, url in [*mirrored_urls.items()]:
        text = text.replace(path, url)
    return text


def either(choices: Iterable[object]) -> str:
    """Lists alternatives: "1, 2 or 4"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


@cache
def divisors_of(number: int) -> tuple[int, ...]:
    """All divisors of `number`, in ascending order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))


def divisors(number: int) -> str:
    """The eight smallest divisors of `number`, as alternatives."""
    return either(divisors_of(number)[:8])


def suggest(found: str, choices: Iterable[str], synonyms: Mapping[str, str] | None = None) -> str:
    """An error's hint for a misspelt name: the closest choice or, failing that, all of them."""
    choices = list(choices)
    meanings = {word: name for word, name in (synonyms or {}).items() if name in choices}
    meanings |= {name: name for name in choices}
    close = get_close_matches(found.lower(), meanings, n=1)
    return f"did you mean {meanings[close[0]]}?" if close else f"use {either(choices)}"
