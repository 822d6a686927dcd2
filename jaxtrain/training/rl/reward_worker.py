"""The process or the thread in which reward functions run. It is asked in lines of JSON."""

import asyncio
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from jaxtrain.core.errors import RunError, UserError
from jaxtrain.core.user_code import explained, find
from jaxtrain.training.reward_config import RewardConfig
from jaxtrain.training.rl.reward_function import Call, Outcome, RewardFunction, timed_out

KEY = "grpo.rewards"

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main()"
_IMPORT_SECONDS = 1800
"""The time for importing the rewards, in which they may download and load models."""
_GRACE_SECONDS = 5
"""An async function is cancelled at its timeout. Only one that blocks costs the worker."""


class Worker:
    """Runs functions on a daemon thread, which is abandoned for a new one if it hangs.

    It is for those of a script or a notebook, which no other process can import.
    """

    def __init__(self, entries: Mapping[str, RewardConfig], columns: Collection[str]) -> None:
        self._entries, self._columns = entries, sorted(columns)
        self._lock, self._is_closed = threading.Lock(), False
        self._socket: socket.socket | None = None
        self.rounds: list[list[str]] = []
        """The names that `run` takes together: each plain function alone, then the async ones."""
        self._async: list[str] = []

    def start(self) -> None:
        """Imports the functions, and refuses those that could not be called."""
        with self._lock:
            if self._is_closed:
                raise RunError("the rewards have been closed")
            self._socket, theirs = socket.socketpair()
            self._launch(theirs)
        entries = {name: entry.model_dump() for name, entry in self._entries.items()}
        try:
            reply = self._ask([entries, self._columns], _IMPORT_SECONDS)
        except TimeoutError:
            reply = f"{KEY} were not imported in {_IMPORT_SECONDS} s; look for what they wait for"
        except ChildProcessError as error:
            reply = f"{KEY} cannot be imported: {error}"
        if isinstance(reply, str):
            self._stop()
            raise UserError(reply)
        self._async, plain = reply, [[name] for name in entries if name not in reply]
        self.rounds = [*plain, reply] if reply else plain

    def run(self, names: list[str], call: Call) -> list[Outcome]:
        """Calls one plain function, or several async ones side by side."""
        if self._socket is None:
            self.start()
        seconds, began = max(self._entries[name].timeout for name in names), time.monotonic()
        limit = seconds + _GRACE_SECONDS if names[0] in self._async else seconds
        try:
            outcomes = [Outcome(**each) for each in self._ask([names, vars(call), limit], limit)]
        except TimeoutError:
            outcomes = [Outcome(error=timed_out(seconds)) for _ in names]
        except ChildProcessError as error:  # It counts as a timeout, for a restart is slow too.
            return [Outcome(error=str(error), seconds=seconds) for _ in names]
        return [replace(outcome, seconds=time.monotonic() - began) for outcome in outcomes]

    def close(self) -> None:
        """Ends any wait for the functions at once. Any thread may call it."""
        self._is_closed = True
        self._stop()

    def _ask(self, request: object, seconds: float) -> Any:
        try:
            if ours := self._socket:
                ours.settimeout(seconds)
                return _exchange(ours, request)
        except TimeoutError:
            self._stop()
            raise
        except (EOFError, OSError):
            pass
        raise ChildProcessError(self._stop())

    def _stop(self) -> str:
        with self._lock:
            if ours := self._socket:
                with ours, suppress(OSError):
                    ours.shutdown(socket.SHUT_RDWR)
            self._socket = None
            return self._end()

    def _launch(self, theirs: socket.socket) -> None:
        threading.Thread(target=_serve, args=[theirs, False], name="reward", daemon=True).start()

    def _end(self) -> str:
        """Ends what `_launch` began, and says how it ended."""
        return "the rewards' thread ended"


class ProcessWorker(Worker):
    """Runs functions in a process, which is killed and started anew if it hangs.

    There they have a main thread, which libraries such as math-verify need for their signals, and
    they do not take the interpreter's lock from the training loop.
    """

    _process: subprocess.Popen[bytes] | None = None

    def _launch(self, theirs: socket.socket) -> None:
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=2,  # Standard output is for the command's results.
                pass_fds=[theirs.fileno()],
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                start_new_session=True,  # Ctrl-C is for the run, which finishes its step first.
            )

    def _end(self) -> str:
        process, self._process = self._process, None
        if process is None:
            return "the rewards' process has ended"
        with process, suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # With all that it has started.
        code = process.returncode
        return "the rewards' process ended " + (
            f"by signal {-code}" if code < 0 else f"with {code}"
        )


def main() -> None:
    """The process's side. It ends with the run, whose end closes its standard input."""

    def end_with_run(lifeline: int) -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    theirs = socket.socket(fileno=int(sys.argv[1]))
    theirs.set_inheritable(False)
    del sys.argv[1:]
    threading.Thread(target=end_with_run, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A read of it must not wait for the run's end.
    _serve(theirs, is_process=True)


def _serve(run: socket.socket, is_process: bool) -> None:
    """Imports the rewards, and answers calls until the run has closed the socket."""
    run.setblocking(True)
    with run, suppress(EOFError, ConnectionError), asyncio.Runner() as runner:
        runner.get_loop()  # Clients that are made on import may look for it.
        given, columns = _received(run)
        entries = {name: RewardConfig(**entry) for name, entry in given.items()}
        try:
            functions = {name: _load(entry, columns) for name, entry in entries.items()}
        except UserError as error:
            _exchange(run, str(error))
            return

        async def side_by_side(names: list[str], call: Call) -> list[Outcome]:
            calls = (functions[name].run_async(call, entries[name].timeout) for name in names)
            return await asyncio.gather(*calls)

        reply: list[Any] = [name for name, function in functions.items() if function.is_async]
        while True:
            names, call, limit = _exchange(run, reply)
            with _at_most(2 * limit + 60) if is_process else nullcontext():
                if functions[names[0]].is_async:
                    outcomes = runner.run(side_by_side(names, Call(**call)))
                else:
                    outcomes = [functions[names[0]].run(Call(**call), runner)]
            reply = [*map(vars, outcomes)]


@contextmanager
def _at_most(seconds: float) -> Iterator[None]:
    """If the run is killed while C code holds the interpreter, nothing else ends this process."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def _exchange(other: socket.socket, message: object) -> Any:
    other.sendall(json.dumps(message, default=str).encode() + b"\n")
    return _received(other)


def _received(other: socket.socket) -> Any:
    with other.makefile("rb") as file:  # The two sides take turns, so no more than a line waits.
        line = file.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line)


def _load(entry: RewardConfig, columns: list[str]) -> RewardFunction:
    found = None
    try:
        found = find(KEY, entry.path)
        return RewardFunction(found, entry.args or {}, columns)
    except UserError as error:
        raise error if found is None else UserError(f"{KEY}: {entry.source}: {error}") from None
    except (Exception, SystemExit) as error:
        raise UserError(f"{KEY}: {entry.source} cannot be made: {explained(error)}") from None
