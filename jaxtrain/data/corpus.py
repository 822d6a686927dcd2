"""From the `data` section to rows that are ready to read."""

from dataclasses import dataclass

from jaxtrain.data.config import DataConfig
from jaxtrain.data.paths import find_files
from jaxtrain.data.rows import Rows
from jaxtrain.data.store import tokenise
from jaxtrain.data.tokenizers import Tokenizer
from jaxtrain.errors import UserError
from jaxtrain.files import explain_os_errors


@dataclass(frozen=True)
class Corpus:
    train: Rows
    eval: Rows | None

    def splits(self) -> dict[str, Rows]:
        return {"train": self.train} | ({"eval": self.eval} if self.eval else {})

    def describe(self) -> list[str]:
        return [
            f"data.{name}: {len(rows.store.tokens):,} tokens in {rows.store.documents:,} "
            f"document(s), as {len(rows):,} rows; stored in {rows.store.path}"
            for name, rows in self.splits().items()
        ]


def prepare(config: DataConfig, tokenizer: Tokenizer) -> Corpus:
    """Tokenises whatever has not been."""
    if config.train is None:
        raise UserError("data.train is required: name a text or JSONL file, a folder or a glob")
    with explain_os_errors("prepare the data", UserError):
        # Find both before tokenising either, which may take hours.
        named = {"data.train": config.train, "data.eval": config.eval}
        files = [find_files(names, key) for key, names in named.items() if names]
        train, *held_out = (
            Rows(tokenise(f, tokenizer), config.seq_len, config.pack) for f in files
        )
    if config.pack and (tokens := len(train.store.tokens)) <= config.seq_len:
        raise UserError(
            f"data.train has {tokens} tokens, and one row of data.seq_len={config.seq_len} takes "
            f"{config.seq_len + 1}; add text, or lower data.seq_len"
        )
    return Corpus(train, held_out[0] if held_out else None)
