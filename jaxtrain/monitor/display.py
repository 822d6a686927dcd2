"""Progress on standard error: a live bar on a terminal or in a notebook, and plain lines."""

import html
import logging
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jaxtrain.core.errors import printable
from jaxtrain.monitor.metrics import Row, is_reinforcement

log = logging.getLogger(__name__)

_LOGGERS = ("jaxtrain", "kernels_pallas")
_REFRESHES_PER_SECOND = 4


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # Looked up each time, since a live bar replaces the stream to keep itself at the bottom.
        print(level + printable(record.getMessage()), file=sys.stderr, flush=True)


def log_to_stderr(verbose: bool) -> None:
    """Shows this project's warnings and, if `verbose`, its progress."""
    for logger in map(logging.getLogger, _LOGGERS):
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO if verbose else logging.WARNING)


@contextmanager
def showing_progress(verbose: bool) -> Iterator[None]:
    """As `log_to_stderr`, for a while. A level or a handler that the program has set stands."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            if not logger.hasHandlers():
                logger.addHandler(handler := _StderrHandler())
                stack.callback(logger.removeHandler, handler)
            if verbose and not logger.level and not logger.isEnabledFor(logging.INFO):
                logger.setLevel(logging.INFO)
                stack.callback(logger.setLevel, logging.NOTSET)
        yield


class _TerminalBar(Progress):
    def __init__(self, console: Console, steps: int) -> None:
        columns = BarColumn(12), TextColumn("{task.description}", markup=False)
        super().__init__(*columns, console=console, refresh_per_second=_REFRESHES_PER_SECOND)
        self._task = self.add_task("", total=steps)
        self.start()

    def show(self, step: int, text: str) -> None:
        self.update(self._task, completed=step, description=text)

    def close(self) -> None:
        self.update(self._task, visible=False)
        self.stop()


class _NotebookBar:
    """One output of a Jupyter cell, which is replaced in place. It needs no widgets."""

    def __init__(self, steps: int) -> None:
        from IPython.display import display

        self._steps, self._content, self._sent_at = steps, {"text/plain": ""}, -1.0
        self._output = display(self._content, raw=True, display_id=True)

    def show(self, step: int, text: str) -> None:
        bar = f'<progress value="{step}" max="{self._steps}"></progress>'
        self._content = {"text/html": f"{bar} {html.escape(text)}", "text/plain": text}
        if time.monotonic() > self._sent_at + 1 / _REFRESHES_PER_SECOND:
            self._send()

    def close(self) -> None:
        self._send()

    def _send(self) -> None:
        self._output.update(self._content, raw=True)
        self._sent_at = time.monotonic()


def _open_bar(steps: int) -> _TerminalBar | _NotebookBar | None:
    if logging.getLogger("jaxtrain").level > logging.INFO:
        return None
    if (console := Console(stderr=True)).is_jupyter:
        return _NotebookBar(steps)
    return _TerminalBar(console, steps) if console.is_interactive else None


def duration(length: float) -> str:
    minutes, seconds = divmod(round(length), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _rewards(row: Row) -> str:
    forms = {
        "reward": "reward {:.4f}",
        "completion_tokens": "length {:.0f}",
        "entropy": "entropy {:.2f}",
        "no_signal": "no signal {:.0%}",
    }
    if_any = {"truncated": "cut off {:.0%}", "unscored": "unscored {:.0f}"}
    shown = [form.format(row[name]) for name, form in forms.items() if row.get(name) is not None]
    return "  ".join(
        shown + [form.format(row[name]) for name, form in if_any.items() if row.get(name)]
    )


class Display:
    """Shows the loss or the reward, the throughput and the time left as training goes."""

    def __init__(self, steps: int, every: int, unit: str = "tokens") -> None:
        self._steps, self._every, self._unit = steps, every, unit
        self._recent: deque[Row] = deque(maxlen=25)
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._rollouts: Row = {}
        """The last row with rewards. Further steps on a batch may have none."""

    def show(self, row: Row) -> None:
        step = row["step"]
        where = f"step {step:>{len(str(self._steps))}}/{self._steps}"
        if "step_seconds" not in row:
            values = (f"{k} {v:.4f}" for k, v in row.items() if isinstance(v, float))
            log.info("%s", "  ".join([where, *values]))
            return
        self._recent.append(row)
        if is_reinforcement(row):
            self._rollouts = row
        summary = self._summary(row)
        if len(self._recent) == 1:
            self._bar = _open_bar(self._steps)
        if self._bar:
            self._bar.show(step, f"{where}  {summary}")
        if step % self._every == 0 or step == self._steps or len(self._recent) == 1:
            log.info("%s  %s", where, summary)

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _summary(self, row: Row) -> str:
        def median(key: str) -> float:
            """The median over recent steps, which a compilation or a save does not move."""
            return statistics.median(recent[key] for recent in self._recent)

        # GRPO's loss is about 0 however well the model does.
        state = _rewards(self._rollouts) if self._rollouts else f"loss {row['loss']:.4f}"
        if "cross_entropy" in row and "divergence" in row:
            state += f"  cross-entropy {row['cross_entropy']:.4f}"
        if "accuracy" in row:
            state += f"  accuracy {row['accuracy']:.3f}"
        if "max_load" in row:
            state += f"  max load {row['max_load']:.2f}"
        if row.get("dropped_tokens", 0) > 0:
            state += f"  dropped {100 * row['dropped_tokens']:.3g}%"
        if len(self._recent) == 1:
            return f"{state}  after {row['step_seconds']:.1f} s, with compilation"
        if self._rollouts:
            # Steps with and without sampling may alternate, so the median would be one of the two.
            seconds = statistics.mean(each["step_seconds"] for each in [*self._recent][1:])
            left = duration((self._steps - row["step"]) * seconds)
            return f"{state}  {seconds:.3g} s/step  {left} left"
        throughput = f"{median('tokens_per_second'):,.0f} {self._unit}/s"
        if "mfu" in row:
            throughput += f"  MFU {median('mfu'):.1%}"
        elif "tflops" in row:
            throughput += f"  {median('tflops'):.3g} TFLOP/s"
        left = duration((self._steps - row["step"]) * median("step_seconds"))
        return f"{state}  {throughput}  {left} left"
