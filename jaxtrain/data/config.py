"""The `data` section."""

from typing import Annotated, Any

from pydantic import PlainValidator

from jaxtrain.section import Count, Section, Text


def _check_paths(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, str) and item and "\0" not in item for item in items):
        raise ValueError(
            f"must be a file, a folder, a glob, or a list of them; found {value!r:.80}"
        )
    return value


Paths = Annotated[str | list[str], PlainValidator(_check_paths)]


class DataConfig(Section):
    train: Paths | None = None
    """A file, a folder, a glob, or a list of them. Required for training."""
    eval: Paths | None = None
    """The same, for held-out text."""
    tokenizer: Text = "bytes"
    """`bytes`, a `tokenizer.json`, or a folder that holds one."""
    eos_token: Text | None = None
    """The token that ends each document. By default the tokenizer's own."""
    seq_len: Count = 256
    """Tokens in a row."""
    pack: bool = True
    """Whether documents share rows."""
