"""Prints docs/config.md from the config's classes."""

import json
from collections import defaultdict
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxtrain.config.schema import Config, inner_section, variants
from jaxtrain.core.section import Section

INTRODUCTION = """\
# Configuration

`make docs` writes this page from the config's classes.

A config is a YAML file, or the name of a bundled one: `quickstart`, `llama3-1b`, `llama3-8b`,
`llama3-8b-1gpu`, `llama3-8b-128k`, `llama3-8b-grpo`, `llama3-70b`, `llama3-405b`, `tiny-moe`,
`mixtral-8x7b`, `qwen3-30b-a3b`, `qwen3.5-9b`, `qwen3.5-9b-sft`, `qwen3.5-9b-lora`, `qwen3-vl-8b`,
`qwen3-vl-8b-sft`, `gpt-oss-20b`, `gpt-oss-20b-sft`, `gpt-oss-20b-lora`, `smollm2-sft`,
`smollm2-lora`, `smollm2-dpo`, `smollm2-kto`, `smollm2-orpo`, `smollm2-simpo`, `smollm2-reward`,
`smollm2-grpo`, `smollm2-distill`, `smollm2-siglip`, `smollm2-siglip-align`, `fashion-questions`,
`classify`, `classify-vit`, `contrastive` or `diffusion`. Only the model, `data.train` and the run's
length are required.

```yaml
extends: llama3-1b  # optional: a bundled config, or a file relative to this one
data: {train: corpus/, eval: held-out.jsonl, tokenizer: tokenizer.json}
train: {steps: 20000, batch_size: 64, microbatches: 8}
```

- On the command line, `train.steps=100` sets a key, and `optimizer.clip_norm=null` clears one.
  `'optimizer={name: sgd, lr: 0.1}'` replaces a whole section.
- `train.steps` replaces the `train.epochs` of a config beneath it, and the other way round. So do
  `data.eval` and `data.eval_fraction`.
- Paths, other than `extends`, are relative to the working directory.
- `1e-4` is a number and `1e5` can be a count. A date is text.
- An unknown key, a key that is given twice and a value of the wrong type are errors.
- A file may have 1 MiB, and 100,000 values in 32 levels once its aliases are expanded.
- Where a section has variants, the first is the default.
"""


def row(name: str, field: FieldInfo, meaning: str | None) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    meaning = " ".join((meaning or "").split())  # A table's cell is one line.
    if get_origin(field.annotation) is Literal:
        meaning += f" One of {', '.join(f'`{x}`' for x in get_args(field.annotation))}."
    return f"| `{name}` | {default.replace(chr(34), '')} | {meaning} |"


def rows(variant: type[Section], tag: object) -> list[str]:
    """A key whose default alone is changed keeps its base class's meaning."""
    lines = []
    for name, field in variant.model_fields.items():
        inherited = (getattr(c, "model_fields", {}).get(name) for c in variant.__mro__)
        meaning = next((f.description for f in inherited if f and f.description), None)
        lines += [row(name, field, meaning)] if name != tag else []
        # Keys that are another library's, and have no meanings of ours, are left to its manual.
        if (inner := inner_section(field)) and any(
            f.description for f in inner.model_fields.values()
        ):
            lines += [line.replace("`", f"`{name}.", 1) for line in rows(inner, None)]
    return lines


def table(title: str, lines: list[str]) -> None:
    print(f"\n{title}\n")
    header = "| Key | Default | Meaning |\n|---|---|---|"
    print("\n".join([header, *lines]) if lines else "This variant has no further keys.")


def main() -> None:
    print(INTRODUCTION, end="")
    for section, outer in Config.model_fields.items():
        tag = outer.discriminator
        tables = {variant: rows(variant, tag) for variant in variants(section)}
        first, *others = tables.values()
        shared = [line for line in first if all(line in other for other in others)]
        table(f"## `{section}`{'' if outer.is_required() else ' (off unless given)'}", shared)
        homes: dict[str, str] = {}  # Each line is printed once, under the first variant with it.
        for variant, lines in tables.items() if isinstance(tag, str) else ():
            name = variant.model_fields[str(tag)].default
            by_home = defaultdict(list)
            for line in (line for line in lines if line not in shared):
                by_home[homes.setdefault(line, name)].append(line)
            own, title = by_home.pop(name, []), f"### `{tag}: {name}`"
            for at, (home, repeated) in enumerate(by_home.items()):
                keys = ", ".join(line.split()[1] for line in repeated)
                title += ("\n" if at else "\n\n") + f"As in `{home}`: {keys}."
            table(title, own)


if __name__ == "__main__":
    main()
