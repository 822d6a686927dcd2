"""The command line: parse, call, print. Commands import what they need, so that help is quick."""

from typing import Annotated

import typer

from jaxtrain.errors import exit_on_error, printable

app = typer.Typer(
    help="Sharded training on JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a bundled config.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings such as train.steps=100."),
]
CpuDevices = Annotated[
    int | None, typer.Option(min=1, max=1024, metavar="N", help="Emulate N devices on the CPU.")
]


@app.command()
def train(config: ConfigName, overrides: Overrides = None, cpu_devices: CpuDevices = None) -> None:
    """Start a run, or resume the one in run.dir."""
    from jaxtrain.config import load_config
    from jaxtrain.run.pretrain import pretrain
    from jaxtrain.run.process import start_process

    loaded = load_config(config, overrides or ())
    start_process(cpu_devices)
    pretrain(loaded)


@app.command()
def prepare(config: ConfigName, overrides: Overrides = None) -> None:
    """Tokenise the data ahead of training."""
    from jaxtrain.config import load_config
    from jaxtrain.monitor.display import log_to_stderr
    from jaxtrain.run.opening import prepare_data

    log_to_stderr(verbose=True)
    _, corpus = prepare_data(load_config(config, overrides or ()))
    print(printable(corpus.report()))


@app.command()
def doctor() -> None:
    """Show versions, devices, and which kernels can run here."""
    from jaxtrain.doctor import findings

    for subject, finding in findings():
        print(f"{subject:<20} {printable(finding)}")


def main() -> None:
    with exit_on_error():
        app(prog_name="jaxtrain")
