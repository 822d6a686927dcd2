"""Prints docs/api.md from the docstrings of the public names."""

import ast
import inspect
import re
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from textwrap import dedent

import jaxtrain

# Each name with its public members. A class's other members are internal.
SECTIONS = {
    "Training and loading": {
        "train": "",
        "TrainResult": "model metrics folder config summary sample",
        "load": "",
        "LoadedModel": "encode logits generate score evaluate save module tokenizer config mesh",
        "Completion": "text ids logprobs finish_reason error",
    },
    "Setting up a run": {
        "start_recipe": "",
        "start_process": "",
        "load_config": "",
        "Config": "",
        "open_run": "",
        "Source": "__len__ __getitem__",
        "Stream": "take state_dict load_state_dict",
        "Reservoir": "take state_dict load_state_dict close",
        "Run": "config mesh progress data folder state batches hooks sample summary",
    },
    "The step and the loop": {
        "build_step": "",
        "Step": "__call__ evaluate gradients score model",
        "fit": "",
        "check": "",
        "Hook": "wrap start record is_due visit close",
        "TrainState": "step params buffers weights averaged",
        "Progress": "step examples tokens",
    },
    "Models": {
        "Model": "embed head context run_block kept_to_ends observe",
        "run_blocks": "",
    },
    "Objectives": {
        "Mean": "",
        "Joint": "",
        "contrastive_losses": "",
        "Objective": "minimised frozen_models zero_at_start unit prepass skips_padding prepare "
        "denominators sums score",
        "TokenObjective": "",
    },
    "Reinforcement learning": {"Environment": "reset step"},
    "Sweeps": {"sweep": "", "SweepResult": "rows metric report"},
    "Errors": {"exit_on_error": "", "UserError": "exit_code", "RunError": "exit_code"},
}


def markdown(docstring: str | None) -> str:
    """A Google-style docstring, with its arguments as a list and its example as a code block."""
    blocks = []
    for block in re.split(r"\n\n(?=\S)", docstring or ""):
        title, _, body = block.partition("\n")
        if title == "Example:":
            block = f"```pycon\n{dedent(body)}\n```"
        elif title == "Args:":
            block = re.sub(r"^([\w, ]+):", r"- `\1`:", dedent(body), flags=re.M)
        blocks.append(block)
    return "\n\n".join(blocks)


def signature(name: str, function: Callable[..., object]) -> str:
    """The call, without `self` and without the annotations, which name internal types."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def attribute_docstrings(kind: type) -> dict[str, str]:
    """The strings that follow a class's annotated attributes, which Python does not keep."""
    body = next(ast.iter_child_nodes(ast.parse(inspect.getsource(kind))))
    return {
        ast.unparse(field.target): inspect.cleandoc(ast.literal_eval(after.value))
        for field, after in pairwise(ast.iter_child_nodes(body))
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def member_row(kind: type, name: str) -> str:
    member = getattr(kind, name, None)
    if inspect.isfunction(member):
        name, meaning = signature(name, member), inspect.getdoc(member)
    elif isinstance(member, property | cached_property):
        meaning = inspect.getdoc(member)
    else:
        meaning = attribute_docstrings(kind).get(name)
        name += f" = {member!r}" if isinstance(member, int | str | tuple) else ""
    return f"| `{name}` | {' '.join((meaning or '').split())} |"


def entry(name: str, members: list[str]) -> str:
    item = getattr(jaxtrain, name)
    docstring = inspect.cleandoc(item.__doc__ or "")
    blocks = [f"### `{name}`"]
    if not inspect.isclass(item) or "\nArgs:" in docstring:
        blocks.append(f"`jaxtrain.{signature(name, item)}`")
    blocks.append(markdown(docstring))
    if members:
        rows = [member_row(item, member) for member in members]
        blocks.append("\n".join(["| Member | Meaning |", "|---|---|", *rows]))
    return "\n\n".join(filter(None, blocks))


def main() -> None:
    print("# API reference\n\n`make docs` writes this page from the docstrings.\n")
    print(markdown(inspect.getdoc(jaxtrain)))
    for title, names in SECTIONS.items():
        print(f"\n## {title}")
        for name, members in names.items():
            print(f"\n{entry(name, members.split())}")


if __name__ == "__main__":
    main()
