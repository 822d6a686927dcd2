"""From a published model's files to `model.vision`: its own tower, or one that is joined to it."""

from collections.abc import Sequence

from pydantic import ValidationError

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.types import Json
from jaxtrain.models.hf.files import tensor_names
from jaxtrain.models.hf.settings import Unsupported, first_fault
from jaxtrain.models.hf.towers import tower_prefix
from jaxtrain.models.hf.wrappers import CONFIG, PIXELS, PROCESSOR, TOKENIZER, read_vision
from jaxtrain.models.towers.config import TowerConfig

_SIZES = ("tower", "layers", "dim", "heads", "mlp_dim", "patch", "image_size", "frames")
PREPROCESSING = ("resize", "min_pixels", "max_pixels", "resample", "mean", "std")
"""The keys of `model.vision` that an image processor's file holds."""
_MARKERS = ("placeholder", "before", "after")
_TAKEN_OVER = {
    "qwen3_vl": ("merge", "deepstack_layers"),
    "gemma3": ("projector", "merge", "two_way", "feature_layers", *_MARKERS),
}
"""By text family, the keys that a tower from that family's own wrapper keeps when it is joined."""


def published_tower(repository: Repository, config: Json, ignored: Sequence[str]) -> TowerConfig:
    """The tower of the model with this `config.json`. Raises `Unsupported` with the reason."""
    names = (PIXELS, PROCESSOR, *([TOKENIZER] if config.get("model_type") == "gemma3" else ()))
    try:
        found = {name: repository.read_json(name, if_cached=True) for name in names}
        files = {name: tree for name, tree in found.items() if tree is not None}
        vision = TowerConfig.model_validate(read_vision(files | {CONFIG: config}, ignored))
    except ValidationError as error:
        raise Unsupported(f"its files give {first_fault(error, 'model.vision')}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise Unsupported(f"its files have a value of the wrong kind: {error}") from None
    except UserError as error:
        raise Unsupported(str(error)) from None
    if (stored := tensor_names(repository)) and tower_prefix(vision, stored) is None:
        raise Unsupported("its safetensors hold no tower")
    return vision


def own_tower(given: Json, own: TowerConfig, name: str) -> Json:
    """`model.vision` with the keys that were given, over those of the model `name`."""
    fixed = (*_SIZES, "projector", "projector_bias", *(["merge"] * (own.projector != "pooled")))
    merged = _merged(own.model_dump(), given, fixed, name)
    for key in ("feature_layers", "deepstack_layers"):
        if (count := _count(merged[key])) != (wanted := _count(getattr(own, key))):
            raise UserError(
                f"model.vision.{key} has {count} layer(s), and the projector of {name} takes "
                f"{wanted}; remove that key, or ask for a new projector with "
                f"model.vision.pretrained={name}"
            )
    return merged


def joined_tower(
    given: Json, family: object, ignored: Sequence[str], own: TowerConfig | None = None
) -> Json:
    """`model.vision` with the tower that its `pretrained` names, and a new projector.

    Args:
      family: that of the text model.
      own: the tower that is replaced, whose way to show a picture the text model has learnt.
    """
    repository = Repository(name := given["pretrained"])
    if (config := repository.read_json(CONFIG)) is None:
        raise UserError(f"model.vision.pretrained={name} has no {CONFIG}")
    try:
        theirs = published_tower(repository, config, ignored)
    except Unsupported as error:
        raise UserError(f"model.vision.pretrained={name}: {error}") from None
    is_kin = str(family).removesuffix("_moe") == (kind := config["model_type"].removesuffix("_moe"))
    is_kin = is_kin and given.get("projector") in (None, theirs.projector)
    more = _TAKEN_OVER.get(kind, ()) if is_kin else ()
    tree = theirs.model_dump(include={*_SIZES, *PREPROCESSING, "activation", "norm_eps", *more})
    if theirs.tower != "qwen3_vl" and given.get("projector", tree.get("projector")) in (
        None,
        "mlp",
    ):
        # As in LLaVA: the last block of a contrastive tower serves its pooled output.
        layers = theirs.feature_layers if kind == "llava" else None
        tree["feature_layers"] = layers or (-2 if theirs.layers > 1 else -1)
    tree |= own.model_dump(include={"token", *_MARKERS}) if own else {}
    return _merged(tree, given, _SIZES, name)


def _merged(tree: Json, given: Json, fixed: Sequence[str], name: str) -> Json:
    given = {key: value for key, value in given.items() if value is not None}
    for key in fixed:
        if given.get(key, tree[key]) != tree[key]:
            raise UserError(
                f"model.vision.{key}={given[key]!s:.80}, and {name} has {tree[key]}, on which its "
                "weights depend; remove that key"
            )
    if isinstance(most := given.get("max_pixels"), int) and most > 0:
        tree = tree | {"min_pixels": min(tree["min_pixels"], most)}
    if given.get("resize", "native") != "native":  # These would have no effect.
        tree = {key: tree[key] for key in tree if key not in ("min_pixels", "max_pixels")}
    return tree | given


def _count(layers: object) -> int:
    return len(layers) if isinstance(layers, list | tuple) else 1
