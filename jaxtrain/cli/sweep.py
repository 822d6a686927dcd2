"""The command `sweep`."""

import json
from typing import Annotated, Literal

import typer

from jaxtrain.cli.options import AsJson, ConfigName, CpuDevices, Overrides
from jaxtrain.core.errors import RunError, printable


def sweep(
    config: ConfigName,
    vary: Annotated[
        list[str],
        typer.Option(metavar="KEY=A,B,...", help="A key's values. Repeat it for a grid."),
    ],
    overrides: Overrides = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Sort by this. By default eval_loss, or eval_reward."),
    ] = None,
    mode: Annotated[
        Literal["min", "max"] | None,
        typer.Option(help="Which end is best. By default min, and max for a reward."),
    ] = None,
    as_json: AsJson = False,
    cpu_devices: CpuDevices = None,
) -> None:
    """Train variants of a config, and compare them."""
    from jaxtrain.config import load_config
    from jaxtrain.parallel.hosts import is_primary
    from jaxtrain.run.process import limit_pinned_memory, start_process
    from jaxtrain.run.sweep import run_sweep
    from jaxtrain.run.variants import axis, grid, load_sweep

    combinations = grid([*map(axis, vary)])
    loaded = load_sweep(lambda own: load_config(config, [*(overrides or ()), *own]), combinations)
    limit_pinned_memory()
    start_process(cpu_devices)
    result = run_sweep(loaded, {}, metric, mode)
    if is_primary():
        print("\n".join(map(json.dumps, result.rows)) if as_json else printable(str(result)))
    if failed := sum(row["status"] != "finished" for row in result.rows):
        raise RunError(f"{failed} of {len(result.rows)} variants diverged or failed")
