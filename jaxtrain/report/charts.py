"""Line charts of the metrics by step, as Vega-Lite specs."""

import math
from collections.abc import Iterable

import numpy as np

from jaxtrain.core.errors import printable
from jaxtrain.monitor.metrics import TASK_PREFIX, is_reinforcement
from jaxtrain.report.figure import Figure, Spec, calculate, layer, layered, position, zoom
from jaxtrain.report.runs import PHASES, Run, Series

# A long series is downsampled to about this many points, at full width and when zoomed in.
_POINTS, _ZOOMED_POINTS = 250, 1000
_MAX_EVAL_DOTS = 50
_FEW_RUNS = 3
_LOG_RATIO = 30
HUES = 7
"""The colours in `page.css`. Further runs use them again, with dashes."""
DASHES = ((1, 0), (7, 5), (1, 4))

_TITLES = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "divergence": "Divergence from the teacher",
    "cross_entropy": "Cross-entropy",
    "chosen_reward": "Reward of the chosen replies",
    "rejected_reward": "Reward of the rejected replies",
    "nll_loss": "Cross-entropy of the chosen replies",
    "log_odds_ratio": "Log odds ratio",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens per second",
    "z_loss": "Z-loss",
    "mtp_loss": "Multi-token prediction loss",
    "balance_loss": "Balance loss",
    "router_z_loss": "Router z-loss",
    "max_load": "Busiest expert's load",
    "idle_experts": "Idle experts",
    "dropped_tokens": "Share of assignments dropped",
}
_EACH_REWARD = "rewards/"
_REINFORCEMENT_TITLES = {
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "reward_std": "Reward's deviation within a group",
    "no_signal": "Share of groups with no signal",
    "completion_tokens": "Completion length, in tokens",
    "longest_completion": "Longest completion",
    "truncated": "Share of completions cut off",
    "turns": "Turns in an episode",
    "entropy": "Entropy",
    "kl": "KL divergence from the reference",
    "clipped": "Share of tokens clipped",
    "sampler_gap": "Gap between sampler and trainer",
    "masked": "Share of tokens masked for that gap",
    "reward_failures": "Completions on which a reward failed",
    "unscored": "Completions with no score",
    "refilled": "Groups sampled as refills",
    "sampling_seconds": "Seconds sampling",
    "reward_seconds": "Seconds waiting for rewards",
    "training_seconds": "Seconds training",
}
_SHARES = ("no_signal", "truncated", "clipped", "masked", "reward_failures", "unscored", "refilled")
_RATES = ("tokens_per_second", "tflops", "mfu")
_TIMINGS = (*_RATES, "step_seconds", *PHASES)
_COUNTS = ("tokens", "eval_tokens", "eval_pairs", "eval_examples")
_FROM_ZERO = ("lr", "idle_experts", "dropped_tokens", *_SHARES, *PHASES, *_RATES, *_COUNTS)
# 3e-4, 1,500 and 20B. Vega leaves a log axis's minor ticks without a label.
_TICK_LABEL = (
    "!datum.label ? '' : inrange(abs(datum.value), [1e4, 9.99e14]) "
    "? replace(format(datum.value, '.9~s'), 'G', 'B') "
    ": format(datum.value, !datum.value || inrange(abs(datum.value), [1e-3, 1e4]) ? ',.9' : '.9~e')"
)
_AXIS = {"labelExpr": _TICK_LABEL, "tickCount": 5, "gridOpacity": {"expr": "datum.label ? 1 : 0"}}
_INSET = 6
"""Pixels around the data, so that a dot at the edge is not clipped."""


def charts(runs: list[Run]) -> list[Figure]:
    """A chart for each metric, over the same steps. With few runs, its `eval_` form joins it."""
    last = int(max([1, *(series.steps[-1] for run in runs for series in run.metrics.values())]))
    names = dict.fromkeys(name for run in runs for name in run.metrics if name != "skipped")
    is_rewarded = is_reinforcement(names)
    titles = _with_rewards(names) if is_rewarded else _TITLES
    groups: dict[str, list[str]] = {name: [] for name in titles}
    for name in sorted(names, key=lambda name: (name in _COUNTS, name.startswith("eval_"))):
        base = name.removeprefix("eval_")
        is_shared = base in names and base not in _COUNTS and len(runs) <= _FEW_RUNS
        groups.setdefault(base if is_shared else name, []).append(name)
    # Step 1 includes compilation.
    wanted = [(name, 1 if name in _TIMINGS else -1) for name in groups]
    if last >= 100 and not is_rewarded:
        # The first fall of the loss takes most of the height, and hides how runs differ later.
        wanted.insert(1, ("loss", last // 5))
    figures: list[Figure] = []
    for name, after in wanted:
        drawn = {
            (index, metric): series
            for metric in groups[name]
            for index, run in enumerate(runs)
            if (series := run.series(metric, after)).steps.size
        }
        if not drawn:
            continue
        curves = [
            {"run": index, "name": printable(runs[index].name), "metric": printable(metric)}
            | {"is_eval": metric != name, **points}
            for (index, metric), series in drawn.items()
            for points in _levels_of_detail(series, last, metric.startswith(("eval_", TASK_PREFIX)))
        ]
        y = _value_encoding(name, list(drawn.values()))
        applies = {
            f"after step {after:,}": after > 0,
            f"○ eval_{name}": any(curve["is_eval"] for curve in curves),
            "log scale": y["scale"].get("type") == "log",
            "marks above: not finite": any(curve["faults"] for curve in curves),
        }
        spec = _spec(curves, last, y, len(runs), height=190 if figures else 300)
        figures.append(Figure(titles.get(name, name), [n for n in applies if applies[n]], spec))
    return figures


def _with_rewards(names: Iterable[str]) -> dict[str, str]:
    """The titles in their order, with the reward first and its parts after it."""
    parts = [name for name in names if name.startswith(_EACH_REWARD)]
    each = {name: f"Reward: {name.removeprefix(_EACH_REWARD)}" for name in parts}
    return dict.fromkeys(["reward", "eval_reward"], "") | each | _REINFORCEMENT_TITLES | _TITLES


def _value_encoding(name: str, drawn: list[Series]) -> Spec:
    finite = [values for s in drawn if (values := s.values[np.isfinite(s.values)]).size]
    low = float(min((values.min() for values in finite), default=0))
    high = float(max((values.max() for values in finite), default=1))
    inset = [{"expr": f"height - {_INSET}"}, _INSET]
    if name in _FROM_ZERO:
        low, high = min(low, 0), max(high, 0) if low or high else 1
    elif low > 1e-300 and high > max(_LOG_RATIO * low, 10 * min(map(np.median, finite))):
        # On a linear axis, one spike would flatten everything else.
        return position("value", low / 1.1, high * 1.1, _AXIS, range=inset, type="log")
    if high - low <= max(1e-5 * abs(high), 1e-300):  # A constant, but for rounding.
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    return position("value", low, high, _AXIS, range=inset, nice=5)


def _levels_of_detail(series: Series, last: int, is_eval: bool) -> list[Spec]:
    """The points to draw. `shown` says when: at full width (false), zoomed in (true) or both."""
    share = (series.steps[-1] - series.steps[0]) / last
    coarse, fine = (
        _downsample(series, max(1, round(share * points)), _MAX_EVAL_DOTS if is_eval else 1)
        for points in (_POINTS, _ZOOMED_POINTS)
    )
    if coarse == fine:
        return [coarse | {"shown": [False, True]}]
    return [coarse | {"shown": [False]}, fine | {"shown": [True]}]


def _downsample(series: Series, points: int, max_dots: int) -> Spec:
    """Neighbouring steps become one point, their mean. Their range is kept, and so is any spike."""
    steps, values = series
    is_binned = len(steps) > 2 * points
    starts = np.arange(0, len(steps), math.ceil(len(steps) / points) if is_binned else 1)
    sizes, is_finite = np.diff(starts, append=len(steps)), np.isfinite(values)
    finite = np.add.reduceat(is_finite, starts, dtype=int)
    sums = np.add.reduceat(np.where(is_finite, values, 0), starts)
    first, has_value = steps[starts], np.pad(finite > 0, 1)
    # No line shows a point between two gaps.
    has_dot = has_value.sum() <= max_dots or ~has_value[:-2] & ~has_value[2:]
    columns = {
        "first": first,
        "value": sums / np.where(finite, finite, np.nan),
        "dots": first[has_value[1:-1] & has_dot],
        "faults": first[finite < sizes],
    }
    ranges = {
        "last": steps[starts + sizes - 1],
        "low": np.fmin.reduceat(values, starts),
        "high": np.fmax.reduceat(values, starts),
    }
    columns |= {key: column if is_binned else column[:0] for key, column in ranges.items()}
    return {key: [*map(_compact, column.tolist())] for key, column in columns.items()}


def _compact(value: float) -> float | None:
    """A count in full, and any other number to float32's 7 digits."""
    if math.isnan(value):
        return None
    return int(value) if value.is_integer() and abs(value) < 2**53 else float(f"{value:.7g}")


def _spec(curves: list[Spec], last: int, y: Spec, runs: int, height: int) -> Spec:
    """`page.js` sets `hidden` and `focus` from the legend."""
    is_zoomed = f"isValid(zoom.step) && span(zoom.step) < {last / 3}"
    transform = [
        {"filter": f"indexof(hidden, datum.run) < 0 && indexof(datum.shown, {is_zoomed}) >= 0"},
        {"flatten": ["first", "last", "value", "low", "high"]},
        *calculate(
            step="(datum.first + (datum.last || datum.first)) / 2",
            hue=f"datum.run % {HUES}",
            steps="datum.first + (datum.last ? ' to ' + datum.last : '')",
            text="datum.value + (datum.last ? ' (mean), ' + datum.low + ' to ' + datum.high : '')",
            tip="{Run: datum.name, Metric: datum.metric, Step: datum.steps, Value: datum.text}",
        ),
    ]
    dashes = f"datum.is_eval ? [2, 3] : {[*map(list, DASHES)]}[floor(datum.run / {HUES}) % 3]"
    hover: Spec = {"type": "point", "nearest": True, "on": "pointerover", "clear": "pointerout"}
    hover["fields"] = ["run", "metric", "first"]  # By default it is the id, which a curve shares.
    in_view = "!zoom.step || inrange(datum.step, zoom.step)"
    fill, edge = (0.16, 0.4) if runs <= _FEW_RUNS else (0.06, 0.25)
    hue = {"field": "hue", "scale": {"domain": [*range(HUES)], "range": "category"}, "legend": None}
    band = {"type": "area", "fillOpacity": fill, "strokeOpacity": edge, "strokeWidth": 1}
    line = {"type": "line", "strokeWidth": 1.6, "strokeDash": {"expr": dashes}}
    dot = {"type": "point", "size": {"expr": "datum.is_eval ? 50 : 8"}}
    fault = {"type": "rule", "y": -12, "y2": -3, "strokeWidth": 2, "clip": False}
    fault["tooltip"] = {"expr": "merge(datum.tip, {Value: 'not finite'})"}
    # A tooltip of fields would read "undefined" on the Voronoi cells that `nearest` adds.
    ring = {"type": "point", "size": 40, "tooltip": {"expr": "(datum.datum || datum).tip"}}
    if_hovered = {"condition": {"param": "hovered", "empty": False, "value": 1}, "value": 0}
    layers = [
        layer("band", band, y=y | {"field": "low"}, y2={"field": "high"}, fill=hue),
        layer("line", line, y=y) | zoom("x", "y"),
        layer("dots", dot, y=y) | _where("indexof(datum.dots, datum.first) >= 0"),
        layer("hover", ring, y=y, opacity=if_hovered)
        | {"params": [{"name": "hovered", "select": hover}]}
        # Points out of view, if they lie on a straight line, get cells that cover the others.
        | _where(in_view, "!zoom.value || inrange(datum.value, zoom.value)"),
        layer("faults", fault) | _where("indexof(datum.faults, datum.first) >= 0", in_view),
    ]
    inset = [_INSET, {"expr": f"width - {_INSET}"}]
    encoding = {
        "x": position("step", 0, last, _AXIS | {"tickMinStep": 1}, range=inset),
        "stroke": hue,
        "detail": [{"field": "run"}, {"field": "metric"}],
        "opacity": {"value": {"expr": "focus < 0 || focus == datum.run ? 1 : 0.12"}},
    }
    legend = [{"name": "hidden", "value": []}, {"name": "focus", "value": -1}]
    return layered(height, curves, layers, params=legend, transform=transform, encoding=encoding)


def _where(*conditions: str) -> Spec:
    return {"transform": [{"filter": condition} for condition in conditions]}
