"""Has a data set of the `datasets` library give its pictures as it stores them."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any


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
