"""The text of `jaxtrain prepare`'s report, and of the data summary at the start of a run."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice

import numpy as np

from jaxtrain.data.example_types import IGNORE_INDEX
from jaxtrain.data.packing.sequences import ExampleSequences
from jaxtrain.data.packing.subset import Subset
from jaxtrain.data.shown_examples import SAMPLE_TOKENS, ShownExample, marked, pieces_of, spread
from jaxtrain.data.tokenization.encoder import LOCATIONS_KEPT
from jaxtrain.data.tokenization.tokenizer import Tokenizer

_MARKED = "with what is trained on between [[ and ]]"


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
    if room := subset.config.patches:
        patches = sum(part.patches for part in subset.examples)
        lines.append(
            f"their room for {room:,} patches is {patches / count / room:.1%} full, and "
            f"{count * room - patches:,} patches are padding"
        )
    if share:
        passes = float(share) * epoch / count
        lines.append(f"gives {float(share):.1%} of the sequences; {passes:.3g} passes in an epoch")
    lines += _notes(subset, with_locations=True)
    if subset.stores and subset.parts and subset.parts[0].store.places is None:
        lines.append(f"stored in {subset.parts[0].store.path}")
    return [_headline(subset), *(f"  {line}" for line in lines)]


def sample(subsets: list[Subset], tokenizer: Tokenizer | None) -> list[str]:
    """One example as the model sees it, or a few with their pictures, with the loss mask marked."""
    first = (_shown(part, part.first(), tokenizer) for part in subsets[0].examples if len(part))
    if examples := pictured(subsets, tokenizer) or [*islice(first, 1)]:
        return ["\n\n".join("\n".join(each.lines(_MARKED)) for each in examples)]
    batch = subsets[0].sequences(np.zeros(1, np.int64))
    length = min(SAMPLE_TOKENS, int(np.append(batch.weights[0], 0).argmin()))
    ids = np.append(batch.tokens[0, 0], batch.targets[0, :length])
    pieces = pieces_of(ids, np.arange(len(ids)) > 0, tokenizer)
    return [f"The start of the first sequence, {_MARKED}:", marked(pieces)]


def pictured(subsets: list[Subset], tokenizer: Tokenizer | None) -> list[ShownExample]:
    """A few of the examples that have pictures, from all over the data."""
    parts, kept = [], []
    for subset in subsets:
        for part, selection in zip(subset.parts, subset.selections, strict=True):
            if isinstance(part, ExampleSequences) and (pictures := part.store.pictures):
                own = np.setdiff1d(selection.examples(), part.dropped, assume_unique=True)
                parts.append(part)
                kept.append(own[(pictures.patches[own] > 0) & ~pictures.is_broken[own]])
    return [_shown(parts[at], example, tokenizer) for at, example in spread(kept)]


def _shown(part: ExampleSequences, example: int, tokenizer: Tokenizer | None) -> ShownExample:
    store, titles = part.store, ["Chosen:", "Rejected:"] if part.store.sides == 2 else [""]
    if store.undesirable is not None:
        titles = ["Undesirable:" if store.undesirable[example] else "Desirable:"]
    pictures = [table.standing(n, starts[0]) for table, n, starts in part.shown_in(example)]
    sides = [
        (title, pieces_of(ids, labels != IGNORE_INDEX, tokenizer, bool(pictures)))
        for title, (ids, labels) in zip(titles, part.read(example), strict=True)
    ]
    form = tokenizer.picture_format if tokenizer else None
    return ShownExample(store.where(example), sides, pictures, form)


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
    limit += f" and data.patches={subset.config.patches}" if subset.config.patches else ""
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
