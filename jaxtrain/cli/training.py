"""The commands that train: `train`, `launch` and `prepare`."""

from typing import Annotated

import typer

from jaxtrain.cli.options import ConfigName, CpuDevices, Overrides
from jaxtrain.core.errors import printable


def train(config: ConfigName, overrides: Overrides = None, cpu_devices: CpuDevices = None) -> None:
    """Start a run, or resume the one in run.dir."""
    from jaxtrain.api.training import train_in_folder
    from jaxtrain.config import load_config
    from jaxtrain.parallel.hosts import is_primary
    from jaxtrain.run.process import limit_pinned_memory, start_process

    loaded = load_config(config, overrides or ())
    limit_pinned_memory(loaded)
    start_process(cpu_devices)
    result = train_in_folder(loaded)
    if is_primary():
        print(printable(result.summary) + (f"\n\n{result.sample}" if result.sample else ""))


def launch(
    first: Annotated[
        str,
        typer.Argument(metavar="[RECIPE.py] CONFIG", help="Without a recipe, as for train."),
    ],
    processes: Annotated[int, typer.Option(min=1, max=1024, metavar="N", help="On this host.")],
    rest: Overrides = None,
    cpu_devices: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="Emulate N devices in each process."),
    ] = None,
    min_processes: Annotated[
        int | None, typer.Option(min=1, metavar="M", help="Carry on with as few as M.")
    ] = None,
    max_restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="The count starts again after 10 good minutes.")
    ] = 5,
    backoff: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="The first wait, which then doubles.")
    ] = 1.0,
    spares: Annotated[
        int, typer.Option(min=0, max=1024, metavar="N", help="Idle slots, to replace dropped ones.")
    ] = 0,
) -> None:
    """Run several processes on this host, and restart them when one fails."""
    from jaxtrain.launch.job import Job
    from jaxtrain.launch.policy import Policy
    from jaxtrain.launch.supervisor import supervise

    policy = Policy(processes, min_processes, max_restarts, backoff, spares)
    job = Job([first, *(rest or ())], processes, cpu_devices, spares)
    raise typer.Exit(supervise(job, policy))


def prepare(config: ConfigName, overrides: Overrides = None) -> None:
    """Tokenise the data ahead of training."""
    from jaxtrain.config import load_config
    from jaxtrain.data.prompts.corpus import PromptCorpus
    from jaxtrain.monitor.display import log_to_stderr
    from jaxtrain.run.sources import prepare_data
    from jaxtrain.training.rl.rewards import check_functions

    log_to_stderr(verbose=True)
    fitted, corpus = prepare_data(load_config(config, overrides or ()))
    print(printable(corpus.report()))
    if fitted.grpo and isinstance(corpus, PromptCorpus):
        check_functions(fitted.grpo.rewards, corpus.columns)
