"""A subset of the corpus: the packed sequences of one source, or the held-out ones."""

from typing import Self

from jaxtrain.core.errors import UserError, record_files
from jaxtrain.data.cache import hash_of
from jaxtrain.data.config import DataConfig
from jaxtrain.data.packing.seq_len import smaller_pictures
from jaxtrain.data.packing.sequences import Concatenated, DocumentSequences, ExampleSequences
from jaxtrain.data.store.holdout import Selection
from jaxtrain.data.store.token_store import Store


class Subset:
    def __init__(
        self,
        name: str,
        stores: list[Store],
        selections: list[Selection],
        config: DataConfig,
        has_overlaps: bool = False,
    ) -> None:
        """With `has_overlaps`, what `selections` leaves out also occurs in the evaluation files."""
        self.name, self.stores, self.config = name, stores, config
        self.selections = selections
        self.overlaps = [each for each in selections if has_overlaps and len(each.held)]
        self.parts = [
            DocumentSequences(selection, config.seq_len, config.pack)
            if selection.store.labels is None
            else ExampleSequences(
                selection, config.seq_len, config.pack, config.overlong, config.patches or 0
            )
            for selection in selections
        ]
        self.documents = [part for part in self.parts if isinstance(part, DocumentSequences)]
        self.examples = [part for part in self.parts if isinstance(part, ExampleSequences)]
        self.sequences = Concatenated(self.parts)
        self.digest = hash_of([part.digest for part in self.parts])

    def checked(self, is_training: bool = True) -> Self:
        """Returns the subset, or refuses one that has nothing to train or evaluate on."""
        seq_len = self.config.seq_len
        if not any(part.targets for part in self.parts):
            for part in self.examples:
                if len(part.dropped):
                    shortest, longest = part.shortest_fit()
                    room = more = ""
                    if part.store.pictures:
                        room = f" and data.patches={self.config.patches}"
                        more = f"; set {smaller_pictures(self.config)}that and data.patches=null"
                    raise UserError(
                        f"{self.name} has no example that fits data.seq_len={seq_len}{room}, "
                        f"starting with {part.store.where(part.dropped[0])}; the shortest needs "
                        f"{shortest}, and data.seq_len={longest} holds them all{more}"
                    )
            if self.overlaps:
                raise UserError(
                    f"every example of {self.name} is in the held-out files too, so none is left "
                    "to train on; evaluate on other data, or set data.eval_fraction instead"
                )
            if causes := [
                f"{count:,} example(s) {text}, starting with {places[0]}"
                for store in self.stores
                for text, (count, places) in store.notes.items()
            ]:
                raise UserError(f"{self.name} has nothing to train on: {'; '.join(causes)}")
            raise UserError(f"{self.name} has no document of two tokens or more to predict")
        tokens = sum(part.tokens for part in self.documents)
        # So short a file is likely a mistake, while a program's list is in plain sight.
        is_listed = any(str(f) in record_files for p in self.documents for f in p.store.files)
        is_short = self.config.pack and not self.examples and tokens <= seq_len
        if is_training and is_short and not is_listed:
            raise UserError(
                f"{self.name} has {tokens} tokens, and one sequence of data.seq_len={seq_len} "
                f"takes {seq_len + 1}; add text, or lower data.seq_len"
            )
        return self
