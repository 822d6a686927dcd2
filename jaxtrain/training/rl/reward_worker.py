"""The process in which reward functions run, and the run's handle on it.

A thread would not do. Libraries such as math-verify need the main thread for their signals, a hung
thread cannot be ended, and one that computes would take the interpreter's lock from the loop.
"""

import asyncio
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

from jaxtrain.core.errors import RunError, UserError
from jaxtrain.core.user_code import explained, find, is_in_program
from jaxtrain.training.rl.reward_config import RewardConfig
from jaxtrain.training.rl.reward_function import Call, Outcome, RewardFunction, timed_out

KEY = "grpo.rewards"

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
_IMPORT_SECONDS = 1800
"""The time for importing the rewards, in which they may download and load models."""
_GRACE_SECONDS = 5
"""An async function is cancelled at its timeout. Only one that blocks costs the process."""


class Worker:
    """Runs the entries' functions in one process, which is started anew if it hangs or dies."""

    def __init__(self, entries: Sequence[RewardConfig], columns: Collection[str]) -> None:
        self._timeouts = [entry.timeout for entry in entries]
        self._setup = [(entry, _pickled(entry)) for entry in entries], sorted(columns)
        self._lock, self._is_closed = threading.Lock(), False
        self._process: subprocess.Popen[bytes] | None = None
        self.is_async: list[bool] = []

    def start(self) -> None:
        """Imports the functions, and refuses those that could not be called."""
        self._connection, theirs = Pipe()
        with self._lock, theirs:
            if self._is_closed:
                raise RunError("the rewards have been closed")
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=2,  # Standard output is for the command's results.
                pass_fds=[theirs.fileno()],
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                start_new_session=True,  # Ctrl-C is for the run, which finishes its step first.
            )
        try:
            reply = self._ask(self._setup, _IMPORT_SECONDS)
        except TimeoutError:
            reply = f"{KEY} were not imported in {_IMPORT_SECONDS} s; look for what they wait for"
        except ChildProcessError as error:
            reply = f"{KEY} cannot be imported: {error}"
        if isinstance(reply, str):
            self._stop()
            raise UserError(reply)
        self.is_async = reply

    def run(self, indices: list[int], call: Call) -> list[Outcome]:
        """Calls one plain function, or several async ones side by side."""
        if self._process is None:
            self.start()
        seconds = max(self._timeouts[index] for index in indices)
        limit = seconds + _GRACE_SECONDS if self.is_async[indices[0]] else seconds
        began = time.monotonic()
        try:
            outcomes = self._ask((indices, call, limit), limit)
        except TimeoutError:
            outcomes = [Outcome(error=timed_out(seconds)) for _ in indices]
        except ChildProcessError as error:  # It counts as a timeout, for a restart is slow too.
            return [Outcome(error=str(error), seconds=seconds) for _ in indices]
        return [replace(outcome, seconds=time.monotonic() - began) for outcome in outcomes]

    def close(self) -> None:
        """Ends the process at once. Any thread may call it."""
        self._is_closed = True
        self._stop()

    def _ask(self, request: object, seconds: float) -> Any:
        try:
            self._connection.send(request)
            if self._connection.poll(seconds):
                return self._connection.recv()
        except (EOFError, OSError):
            code = self._stop()
            how = f"by signal {-code}" if code < 0 else f"with code {code}"
            raise ChildProcessError(f"the rewards' process ended {how}") from None
        self._stop()
        raise TimeoutError

    def _stop(self) -> int:
        """Kills the process with all that it has started, and gives its exit code."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return 0
        with process, suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.returncode


def _pickled(entry: RewardConfig) -> bytes | None:
    """A function of the running program or notebook, which another process could not import."""
    if not is_in_program(entry.path):
        return None
    import cloudpickle

    found = find(KEY, entry.path)
    try:
        return bytes(cloudpickle.dumps(found))
    except Exception as error:
        raise UserError(
            f"{KEY}: {entry.source} runs in a process of its own, and uses what cannot be copied "
            f"there ({error}); make that inside the function, or move both to a file and name it "
            "as file.py:function"
        ) from None


def serve() -> None:
    """The worker's side: imports the rewards, and answers calls until the run has ended."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    del sys.argv[1:]
    threading.Thread(target=_end_with_run, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A read of it must not wait for the run's end.
    with suppress(EOFError, BrokenPipeError), asyncio.Runner() as runner:
        runner.get_loop()  # Clients that are made on import may look for it.
        entries, columns = connection.recv()
        try:
            functions = [_load(entry, pickled, columns) for entry, pickled in entries]
        except UserError as error:
            connection.send(str(error))
            return
        connection.send([function.is_async for function in functions])
        while True:
            indices, call, limit = connection.recv()
            # If the run is killed while C code here holds the interpreter, nothing else ends this.
            faulthandler.dump_traceback_later(2 * limit + 60, exit=True)
            if functions[indices[0]].is_async:
                calls = [functions[i].run_async(call, entries[i][0].timeout) for i in indices]
                outcomes = runner.run(_gathered(calls))
            else:
                outcomes = [functions[indices[0]].run(call, runner)]
            faulthandler.cancel_dump_traceback_later()
            connection.send(outcomes)


async def _gathered(calls: list[Any]) -> list[Outcome]:
    return await asyncio.gather(*calls)


def _load(entry: RewardConfig, pickled: bytes | None, columns: list[str]) -> RewardFunction:
    found = None
    try:
        found = pickle.loads(pickled) if pickled else find(KEY, entry.path)
        return RewardFunction(found, entry.args or {}, columns)
    except UserError as error:
        raise error if found is None else UserError(f"{KEY}: {entry.source}: {error}") from None
    except (Exception, SystemExit) as error:
        raise UserError(f"{KEY}: {entry.source} cannot be made: {explained(error)}") from None


def _end_with_run(lifeline: int) -> None:
    """The run holds this pipe's other end, which closes however the run ends."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
