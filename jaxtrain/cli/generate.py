"""The `generate` command."""

from typing import Annotated

import typer

from jaxtrain.cli.options import AsJson, Average, CpuDevices, Model, Overrides, typed_command
from jaxtrain.core.errors import UserError

_READING = ("data.columns.*", "data.encoding", "data.tsv_quotes")


def generate(
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Give it again for a batch.")
    ] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="One prompt on each line, or records.")
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A picture for each prompt. Give it again for more."),
    ] = None,
    chat: Annotated[
        bool,
        typer.Option(
            "--chat",
            help="Use the chat template. With no prompt, converse, or answer each piped line.",
        ),
    ] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="For --chat.")] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The most new tokens.")] = 128,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="By default 0, or 1 with a filter.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Keep the K likeliest.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Keep the likeliest that reach P.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option(metavar="P", help="Keep those within P times the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float, typer.Option(metavar="R", help="Above 1, discourages repeated tokens.")
    ] = 1.0,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A stop string. Give it again for more."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The sampling seed.")] = 0,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most sequences at a time.")
    ] = None,
    average: Average = False,
    as_json: AsJson = False,
    cpu_devices: CpuDevices = None,
) -> None:
    """Continue prompts, or chat."""
    if prompt and prompts:
        raise UserError("give --prompt or --prompts, and not both")
    if not (prompt or prompts or chat):
        raise UserError("give --prompt TEXT, --prompts FILE, or --chat to converse")
    if image and prompts:
        raise UserError('--image goes with --prompt; in --prompts, give each record its "images"')
    if not all(name.strip() for name in image or ()):
        raise UserError("--image is empty; name a picture's file, or leave the option out")
    if system is not None and not chat:
        raise UserError("--system is a turn of a conversation; add --chat")
    if as_json and not (prompt or prompts):
        raise UserError("--json needs --prompt or --prompts")

    from jaxtrain.api.model import KEYS, LoadedModel
    from jaxtrain.cli.completions import converse, print_completions, prompts_in
    from jaxtrain.data.example_types import pictures_in
    from jaxtrain.models.generation.config import Sampling
    from jaxtrain.parallel.hosts import together
    from jaxtrain.run.load_model import open_model
    from jaxtrain.run.process import start_process
    from jaxtrain.run.prompt_encoding import measured, parsed

    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling = Sampling.from_options(
        max_tokens=max_tokens,
        repetition_penalty=repetition_penalty,
        stop=stop or (),
        seed=seed,
        **filters,
    )
    start_process(cpu_devices)
    keys = (*KEYS, *_READING) if prompts else KEYS
    saved = open_model(model, overrides or (), keys, average, typed_command())
    loaded = LoadedModel(saved)
    data = loaded.prompting.data
    given = prompts_in(prompts, data) if prompts else prompt
    pictures = []
    if image:  # A picture that cannot be had is refused before the weights are read.
        refs = pictures_in(parsed("", data, images=image))
        pictures = together(lambda: [each.ref for each in measured(refs, data)])
        given = [parsed(text, data, images=pictures) for text in prompt or ()]
    writer = loaded.writer
    writer.batch_size = batch_size
    history = [] if system is None else [{"role": "system", "content": system}]
    if given:
        print_completions(writer, given, sampling, history if chat else None, as_json)
    else:
        converse(writer, sampling, history, pictures)
