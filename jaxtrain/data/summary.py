"""The text of `jaxtrain prepare`'s report, and of the data summary at the start of a run."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import groupby

import numpy as np

from jaxtrain.data.example_types import IGNORE_INDEX
from jaxtrain.data.packing.subset import Subset
from jaxtrain.data.tokenization.encoder import LOCATIONS_KEPT
from jaxtrain.data.tokenization.tokenizer import Tokenizer

_SAMPLE_TOKENS = 200
"""How many tokens are shown of a document, and at each end of a long span of an example."""


def brief(subset: Subset) -> list[str]:
    notes = (f"{subset.name}: {note}" for note in _notes(subset, with_locations=False))
    return [_headline(subset), *notes]


def details(subset: Subset, share: Fraction | None, epoch: int) -> list[str]:
    tokens, targets, positions = (
        sum(getattr(part, name) for part in subset.parts)
        for name in ("tokens", "targets", "positions")
    )
    count, seq_len = len(subset.sequences), subset.config.seq_len
    lines = [
        f"{targets:,} tokens are targets, {targets / tokens:.1%} of all",
        f"sequences of {seq_len} are {positions / count / seq_len:.1%} full",
    ]
    if share:
        passes = float(share) * epoch / count
        lines.append(f"gives {float(share):.1%} of the sequences; {passes:.3g} passes in an epoch")
    lines += _notes(subset, with_locations=True)
    if subset.stores and subset.parts and subset.parts[0].store.places is None:
        lines.append(f"stored in {subset.parts[0].store.path}")
    return [_headline(subset), *(f"  {line}" for line in lines)]


def sample(subset: Subset, tokenizer: Tokenizer | None) -> list[str]:
    """One example as the model sees it, with its loss mask marked."""
    for part in (part for part in subset.examples if len(part)):
        example = part.first()
        lines = [f"{part.store.where(example)}, with what is trained on between [[ and ]]:"]
        for side, (ids, labels) in enumerate(part.read(example)):
            lines += [("Chosen:", "Rejected:")[side]] if part.store.sides == 2 else []
            if part.store.undesirable is not None:
                lines.append("Undesirable:" if part.store.undesirable[example] else "Desirable:")
            lines.append(_with_loss_marked(ids, labels != IGNORE_INDEX, tokenizer))
        return lines
    batch = subset.sequences(np.zeros(1, np.int64))
    length = min(_SAMPLE_TOKENS, int(np.append(batch.weights[0], 0).argmin()))
    ids = np.append(batch.tokens[0, 0], batch.targets[0, :length])
    title = "The start of the first sequence, with what is trained on between [[ and ]]:"
    return [title, _with_loss_marked(ids, np.arange(len(ids)) > 0, tokenizer)]


def notes_by_kind(subset: Subset) -> dict[str, str]:
    """The notes of `brief`, each by its words before any count or location."""
    notes = _notes(subset, with_locations=False)
    return {n.partition("(s) ")[2].partition("; first")[0]: n for n in notes if n[0] != " "}


def label_balance(sources: list[Subset], shares: list[Fraction]) -> list[str]:
    """The KTO paper's advice on the two weights, unless the labels are about equally common."""
    desirable, undesirable = sum(
        (
            np.array(_label_counts(source)) * float(share) / len(source.sequences)
            for source, share in zip(sources, shares, strict=True)
        ),
        np.zeros(2),
    )
    if 0.9 * desirable <= undesirable <= 1.1 * desirable:
        return []
    if not (desirable and undesirable):
        label = "desirable" if desirable else "undesirable"
        return [f"Every reply is {label}, and KTO learns best from both kinds; check the labels"]
    # The weighted desirable examples should be 1 to 4/3 times the weighted undesirable ones.
    ratio = undesirable / desirable
    key, low = ("desirable", ratio) if ratio > 1 else ("undesirable", 3 / 4 / ratio)
    return [
        f"{desirable / (desirable + undesirable):.0%} of the replies are desirable; KTO's paper "
        f"advises kto.{key}_weight from {low:.3g} to {low * 4 / 3:.3g}, with the other weight at 1"
    ]


def _label_counts(subset: Subset) -> tuple[int, int]:
    undesirable = sum(part.count_undesirable() for part in subset.examples)
    return sum(part.examples for part in subset.examples) - undesirable, undesirable


def _headline(subset: Subset) -> str:
    is_paired = any(part.store.sides == 2 for part in subset.examples)
    kinds = ("document", subset.documents), ("pair" if is_paired else "example", subset.examples)
    counts = " and ".join(
        f"{sum(part.examples for part in parts):,} {kind}(s)" for kind, parts in kinds if parts
    )
    if any(part.store.undesirable is not None for part in subset.examples):
        counts += ", {:,} desirable and {:,} undesirable".format(*_label_counts(subset))
    tokens = sum(part.tokens for part in subset.parts)
    count = len(subset.sequences)
    return f"{subset.name}: {tokens:,} tokens in {counts}, as {count:,} sequences"


def _notes(subset: Subset, with_locations: bool) -> Iterator[str]:
    """The counts of examples that were changed or left out, with their first locations.

    Locating an example may mean reading a long file, which the start of a run should not.
    """
    for store in subset.stores:
        for text, (count, locations) in store.notes.items():
            yield from _counted(count, text, locations)
    limit = f"data.seq_len={subset.config.seq_len}"
    found = [
        (each.store, each.held[:, 0], "were left out, since the held-out files have them too")
        for each in subset.overlaps
    ]
    for part in subset.examples:
        reason = f"no reply would be left at {limit}" if part.may_cut else f"they exceed {limit}"
        found.append((part.store, part.cut, f"were cut at the end to fit {limit}"))
        found.append((part.store, part.dropped, f"were dropped, since {reason}"))
    for store_part, examples, text in found:
        if len(examples):
            shown = examples[: LOCATIONS_KEPT if with_locations else 0]
            yield from _counted(len(examples), text, [*map(store_part.where, shown)])


def _counted(count: int, text: str, locations: list[str]) -> list[str]:
    first = f"; first at {locations[0]}" if locations else ""
    return [f"{count:,} example(s) {text}{first}", *(f"  then at {at}" for at in locations[1:])]


def _with_loss_marked(ids: np.ndarray, is_trained: np.ndarray, tokenizer: Tokenizer | None) -> str:
    def show(start: int, end: int) -> str:
        if end - start > 2 * _SAMPLE_TOKENS:
            return f"{show(start, start + _SAMPLE_TOKENS)} [...] {show(end - _SAMPLE_TOKENS, end)}"
        if not tokenizer:
            return "".join(f" {index}" for index in ids[start:end]) + " "
        # A decoder may drop the space that starts a text, so give it the token before.
        before = tokenizer.decode(ids[max(start - 1, 0) : start])
        text = tokenizer.decode(ids[max(start - 1, 0) : end])
        return text[len(before) :] if text.startswith(before) else tokenizer.decode(ids[start:end])

    pieces, start = [], 0
    for is_marked, run in groupby(is_trained):
        end = start + len(list(run))
        pieces.append(f"[[{show(start, end)}]]" if is_marked else show(start, end))
        start = end
    return "".join(pieces).rstrip("\n")
