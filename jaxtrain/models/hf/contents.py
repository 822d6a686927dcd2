"""What a published model's files hold, going by their headers."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxtrain.core.errors import UserError
from jaxtrain.models.hf.files import FLOATS, tensors_in
from jaxtrain.models.hf.multimodal import OTHER_PARTS, text_name
from jaxtrain.models.hf.quantisation import Quantisation, Source

_BUFFER = re.compile(r".*\.(inv_freq|(attn|attention)\.(masked_)?bias)")
WIDENED = FLOATS | {"fp8": "float32", "mxfp4": "bfloat16"}
"""The dtype that each kind of stored weight is read in."""


def stored_tensors(
    model: str, files: list[Path], quantisation: Quantisation | None
) -> dict[str, Source]:
    """The tensors in these files, by the names that they would have in the text model alone."""

    def by_name(sources: Iterable[Source], rename: Callable[[str], str]) -> dict:
        found: dict[str, Source] = {}
        for source in sources:
            if found.setdefault(rename(source.name), source) is not source:
                raise UserError(f"{model} has the tensor {source.name} twice")
        return found

    def is_weight(each: Source) -> bool:
        # The empty ones are the shared experts of a model that has none.
        is_derived = _BUFFER.fullmatch(each.name) or 0 in each.shape
        return not is_derived or bool(OTHER_PARTS.fullmatch(each.name))

    stored = by_name(filter(is_weight, (x for f in files for x in tensors_in(f).values())), str)
    return by_name((quantisation.joined(stored) if quantisation else stored).values(), text_name)


def checked(model: str, name: str, source: Source | None, shape: tuple[int, ...]) -> Source:
    """A model's tensor, which must be there, in a dtype that can be read and in this shape."""
    if source is None:
        raise UserError(f"{model} has no tensor {name}, which its config needs")
    if source.dtype not in WIDENED:
        advice = "use a model in float32, bfloat16 or float16"
        if source.dtype == "F8_E4M3":
            advice = f"it needs {source.name}_scale_inv, and a quantization_config for fp8"
        raise UserError(f"{source.file}: {source.name} is {source.dtype}; {advice}")
    if source.shape != shape:
        raise UserError(
            f"{source.file}: {source.name} has the shape {source.shape}, and the model's "
            f"config needs {shape}"
        )
    return source


def spare_mtp(names: set[str], used: int) -> set[str]:
    """The tensors of the multi-token prediction (MTP) layers that the model does not use."""
    mark = "eh_proj.weight"
    layers = tuple(name.removesuffix(mark) for name in names if name.endswith(f".{mark}"))
    apart = (re.match(r"mtp\.(?:layers\.(\d+)\.)?", name) for name in names)
    spare = {each.string for each in apart if each and int(each[1] or 0) >= used}
    return spare | {name for name in names if name.startswith(layers)}


def commonest(sources: Iterable[Source]) -> str:
    """The stored dtype that the most elements have."""
    sizes = Counter[str]()
    for source in sources:
        sizes[source.dtype] += math.prod(source.shape)
    return sizes.most_common(1)[0][0]


def usual_dtype(sources: list[Source]) -> str:
    """The smallest dtype that holds all these tensors exactly, but for a minority in float32."""
    usual = commonest(sources)
    dtypes = {WIDENED[each.dtype] for each in sources if each.dtype != "F32" or usual == "F32"}
    return dtypes.pop() if len(dtypes) == 1 else "float32"
