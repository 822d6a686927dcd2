"""Has a data set of the `datasets` library give its pictures as it stores them."""

from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

from jaxtrain.data.readers.keys import normalized


def undecoded(dataset: Any) -> Any:
    """A view of a data set whose `Image` features give `{bytes, path}`, and no PIL image.

    Decoding would be slow, would come before the limit on pixels, and would fail with no row named.
    """
    if not any(image.decode for image in _images(dataset.features)):
        return dataset
    if not hasattr(dataset, "format"):  # An `IterableDataset`.
        return dataset.cast(_switched_off(deepcopy(dataset.features))).with_format(None)
    if (form := dataset.format)["type"] == "custom":  # The user's transform expects PIL images.
        return dataset
    # This copies the features and not the table, which `cast` would write anew.
    view = dataset.with_format(None, form["columns"], form["output_all_columns"])
    _switched_off(view.info.features)
    return view


def without_ignored(dataset: Any, ignore: Collection[str]) -> Any:
    """A data set less its ignored columns of pictures, which would be copied for nothing."""
    features, ignored = getattr(dataset, "features", None) or {}, {*map(normalized, ignore)}
    unread = [k for k, own in features.items() if normalized(k) in ignored and [*_images(own)]]
    if not unread or getattr(dataset, "format", {}).get("type") == "custom":  # It may read them.
        return dataset
    # An `IterableDataset` would decode them first, and may be a stream whose state is recorded.
    return dataset.remove_columns(unread) if hasattr(dataset, "format") else dataset


def _switched_off(features: Any) -> Any:
    for image in _images(features):
        image.decode = False
    return features


def _images(feature: Any) -> Iterator[Any]:
    """The `Image` features at any depth."""
    if type(feature).__name__ == "Image":
        yield feature
    elif isinstance(feature, dict):
        for inner in feature.values():
            yield from _images(inner)
    elif hasattr(feature, "feature"):
        yield from _images(feature.feature)
