"""Prints docs/config.md from the config's classes."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxtrain.config.schema import Config, variants

INTRODUCTION = """\
# Configuration

`make docs` writes this page from the config's classes.

A config is a YAML file, or the name of a bundled one: `quickstart`, `llama3-1b`, `llama3-8b`,
`llama3-70b` or `llama3-405b`. Only the model, `data.train` and the run's length are required.

```yaml
extends: llama3-1b  # optional: a bundled config, or a file relative to this one
data: {train: corpus/, eval: held-out.jsonl, tokenizer: tokenizer.json}
train: {steps: 20000, batch_size: 64, microbatches: 8}
```

- On the command line, `train.steps=100` sets a key, and `optimizer.clip_norm=null` clears one.
  `'optimizer={name: sgd, lr: 0.1}'` replaces a whole section.
- Paths, other than `extends`, are relative to the working directory.
- `1e-4` is a number and `1e5` can be a count. A date is text.
- An unknown key, a key that is given twice and a value of the wrong type are errors.
- A file may have 1 MiB, and 100,000 values in 32 levels once its aliases are expanded.
- Where a section has variants, the first is the default.
"""


def row(name: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    meaning = field.description or ""
    if get_origin(field.annotation) is Literal:
        meaning += f" One of {', '.join(f'`{x}`' for x in get_args(field.annotation))}."
    return f"| `{name}` | {default.replace(chr(34), '')} | {meaning} |"


def main() -> None:
    print(INTRODUCTION, end="")
    for section, outer in Config.model_fields.items():
        tag = outer.discriminator
        for variant in variants(section):
            kind = f": `{tag}: {variant.model_fields[tag].default}`" if isinstance(tag, str) else ""
            print(f"\n## `{section}`{kind}{'' if outer.is_required() else ' (off unless given)'}\n")
            print("| Key | Default | Meaning |\n|---|---|---|")
            for name, field in variant.model_fields.items():
                if name != tag:
                    print(row(name, field))


if __name__ == "__main__":
    main()
