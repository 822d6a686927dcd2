"""From the `data` section to rows that are ready to read."""

import logging
from dataclasses import dataclass
from pathlib import Path

from jaxtrain.data.config import DataConfig
from jaxtrain.data.paths import find_files
from jaxtrain.data.rows import Rows
from jaxtrain.data.store import tokenise
from jaxtrain.data.tokenizers import Tokenizer
from jaxtrain.errors import UserError
from jaxtrain.files import explain_os_errors

log = logging.getLogger(__name__)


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

    def rows(paths: list[Path]) -> Rows:
        return Rows(tokenise(paths, tokenizer), config.seq_len, config.pack)

    with explain_os_errors("prepare the data", UserError):
        # Find both before tokenising either, which may take hours.
        files = find_files(config.train, "data.train")
        held_out = find_files(config.eval, "data.eval") if config.eval else []
        train, evaluation = rows(_without(files, held_out)), rows(held_out) if held_out else None
    if config.pack and (tokens := len(train.store.tokens)) <= config.seq_len:
        raise UserError(
            f"data.train has {tokens} tokens, and one row of data.seq_len={config.seq_len} takes "
            f"{config.seq_len + 1}; add text, or lower data.seq_len"
        )
    return Corpus(train, evaluation)


def _without(files: list[Path], held_out: list[Path]) -> list[Path]:
    """A training folder often holds the evaluation file too."""
    excluded = {path.resolve() for path in held_out}
    kept = [path for path in files if path.resolve() not in excluded]
    if not kept:
        log.warning("all of data.train is in data.eval too, so eval_loss is not a held-out loss")
    elif len(kept) < len(files):
        log.info("data.train: leaving out %d file(s) of data.eval", len(files) - len(kept))
    return kept or files
