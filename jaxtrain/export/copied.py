"""The tensors that an export copies from the pretrained model's files."""

import logging
from typing import NamedTuple

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.export.files import cast
from jaxtrain.export.source import Source
from jaxtrain.models.hf.contents import stored_tensors
from jaxtrain.models.hf.files import FLOATS, Stored, weight_files
from jaxtrain.models.hf.multimodal import TEXT_ONLY, text_name
from jaxtrain.models.hf.provenance import fingerprint
from jaxtrain.models.hf.quantisation import Quantisation, Scaled
from jaxtrain.models.pretrained import read_published

log = logging.getLogger(__name__)


class Copied(NamedTuple):
    name: str
    source: Stored | Scaled

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def as_stored(self) -> dict[str, np.ndarray]:
        if isinstance(self.source, Stored):
            return {self.name: self.source.read()}
        return {text_name(piece.name): piece.read() for piece in self.source.pieces}

    def widened(self, dtype: str) -> dict[str, np.ndarray]:
        """As it is stored, unless that would need a `quantization_config`."""
        if isinstance(self.source, Stored):
            return self.as_stored()
        return {self.name: cast(self.name, self.source.read(), dtype)}


def other_tensors(source: Source) -> list[Copied]:
    """What the base has beside the weights that were loaded, such as a tower that is not read."""
    packaging, cause = source.packaging, "has other weights now"
    if not (packaging.others and packaging.base):
        return []
    try:
        files = weight_files(Repository(base := packaging.base.replace("$", "$$")))
        if fingerprint(files) == packaging.fingerprint:
            quantisation = read_published(base, source.model.ignore).quantisation
            stored = stored_tensors(base, files, quantisation)
            return [Copied(name, stored[name]) for name in packaging.others]
    except UserError as error:
        cause = f"cannot be read ({error})"
    lost = (
        f"the export copies {len(packaging.others)} tensor(s) that were not loaded, such as "
        f"{packaging.others[0]}, from {packaging.base}, which {cause}"
    )
    if packaging.wrapper and not source.model.vision:
        raise UserError(
            f"{lost}; put that model back, or export the text model alone by adding "
            f"model.ignore={TEXT_ONLY} to jaxtrain export"
        )
    log.warning("Leaving out tensors that the model never uses: %s", lost)
    return []


def quantised_tensors(source: Source) -> tuple[Quantisation | None, list[Copied]]:
    """The format and the text model's tensors, if they are quantised and unchanged."""
    base = source.published
    if not base or source.saved.config.lora or TEXT_ONLY in source.model.ignore:
        return None, []
    stored = {
        name: each
        for tensor, sources in base.sources.items()
        for name, each in zip(tensor.names(), sources, strict=True)
    }
    if not any(isinstance(each, Scaled) for each in stored.values()):
        return None, []
    stored |= {name: stored[original] for name, original in source.copies().items()}
    return base.published.quantisation, [Copied(*item) for item in stored.items()]


def unquantised_dtype(tensors: list[Copied]) -> str:
    """The dtype of the largest tensor that has no scales, such as the embedding."""
    plain = (each.source for each in tensors if each.source.dtype in FLOATS)
    return FLOATS[max(plain, key=lambda each: np.prod(each.shape)).dtype]
