"""From a published model's `config.json` to our `model` section."""

from contextlib import suppress
from difflib import get_close_matches
from typing import NamedTuple, TypeGuard

import jax
from flax import nnx
from pydantic import ValidationError

from jaxtrain.core.errors import UserError, either
from jaxtrain.core.hub import Repository
from jaxtrain.core.types import Json
from jaxtrain.models.families.base import Family
from jaxtrain.models.families.moe import MoeFamily
from jaxtrain.models.hf.classifier import pop_classifier
from jaxtrain.models.hf.files import tensor_names
from jaxtrain.models.hf.multimodal import (
    DEFAULT_SIZES,
    TEXT_ONLY,
    TIED_BY_DEFAULT,
    UNREAD_KEYS,
    text_name,
)
from jaxtrain.models.hf.quantisation import Quantisation
from jaxtrain.models.hf.settings import Unsupported, first_fault
from jaxtrain.models.hf.wrappers import check_text_model
from jaxtrain.models.layers.weights import named_weights
from jaxtrain.models.pretrained_tower import joined_tower, own_tower, published_tower
from jaxtrain.models.registry import FAMILIES

_PUBLISHED = [family for family in FAMILIES if hasattr(family, "hf")]
_TIED, _QUANTISED = "tie_word_embeddings", "quantization_config"

# The weights depend on these in every family, and on any other key that changes their shapes.
_FIXED = ("family", "layers", "dim", "heads", "kv_heads", "head_dim", "mlp_dim", "vocab_size")
# These change the weights in ways that loading allows for, or checks by itself.
_FREE = ("pretrained", "ignore", "tie_embeddings", "max_positions", "bias_rate")


class Published(NamedTuple):
    """What a `config.json` says."""

    model: Family
    quantisation: Quantisation | None
    wrapper: Json | None
    """Of a multimodal model, all but the text model's settings and the quantisation."""
    why_no_tower: str | None = None
    """Why a multimodal model's `vision` is None, unless that was asked for."""


def complete(section: Json) -> Json:
    """A `model` section that names `pretrained`, with the other keys filled in from that model."""
    published = read_published(name := section["pretrained"], ignored_keys(section))
    found = _as_family(published.model, section.get("family"))
    tree, given = found.model_dump(), dict(section)
    if (vision := given.pop("vision", None)) is not None:
        tree["vision"] = _vision(vision, published, section | {"family": found.family})
    if given.get("head") and "mtp_layers" in tree:
        tree["mtp_layers"] = 0  # They need the vocabulary's head.
    for key in [key for key in tree if given.get(key, tree[key]) != tree[key]]:
        if not _is_fixed(found, key, given[key]):
            continue
        if (value := given.pop(key)) is not None:
            raise UserError(
                f"model.{key}={value!s:.80}, and {name} has {tree[key]}; remove that key, or "
                f"replace the whole section with 'model={{pretrained: {name}}}'"
            )
    given = {k: v for k, v in given.items() if v is not None or k in tree}
    if isinstance(found, MoeFamily) and not found.routing().has_bias and given.get("bias_rate"):
        raise UserError(
            f"model.bias_rate moves a bias that the routers of {name} lack; remove that key, and "
            "even the load with model.balance_loss"
        )
    if "expert_groups" in given and tree.get("top_groups", 0) == tree.get("expert_groups"):
        del tree["top_groups"]  # Tokens reach every group, and still do.
    return tree | given


def with_joined_tower(section: Json) -> Json:
    """A `model` section from scratch, with the keys that `vision.pretrained` brings."""
    if not _names_tower(vision := section.get("vision")):
        return section
    return section | {"vision": joined_tower(vision, section.get("family"), ignored_keys(section))}


def _names_tower(vision: object) -> TypeGuard[Json]:
    name = vision.get("pretrained") if isinstance(vision, dict) else None
    return isinstance(name, str) and bool(name)


def _vision(given: object, published: Published, section: Json) -> object:
    """`model.vision` of a pretrained model, of which some keys are given."""
    name, ignored, own = section["pretrained"], ignored_keys(section), published.model.vision
    if TEXT_ONLY in ignored:
        raise UserError(
            f"model.ignore={TEXT_ONLY} leaves out every tower, and model.vision is set; remove "
            "one. model.vision.pretrained replaces a model's own tower by itself"
        )
    if _names_tower(given):
        return joined_tower(given, section["family"], ignored, own)
    if not isinstance(given, dict):
        return given
    if published.why_no_tower and "layers" not in given:
        raise UserError(f"model.vision is set, and {published.why_no_tower}")
    return own_tower(given, own, name) if own else given


def _as_family(model: Family, name: object) -> Family:
    """The model in the family `name`, if that adds only multi-axis RoPE, or else as it is."""
    for family in _PUBLISHED:
        if (
            getattr(family, "plain", None) is type(model)
            and name == family.model_fields["family"].default
        ):
            keys = {k: v for k, v in model.model_dump().items() if k in family.model_fields}
            wider = family.model_validate(keys | {"family": name})
            return wider if wider.without_tower().model_dump() == model.model_dump() else model
    return model


def why_no_pictures(model: Family) -> str | None:
    """Why the tower of `model.pretrained` was left out, if it has one that was."""
    if model.vision or not model.pretrained:
        return None
    if TEXT_ONLY in model.ignore:
        return f"model.ignore={TEXT_ONLY} leaves out the tower of {model.pretrained}; remove that"
    with suppress(UserError):  # A run outlives its base.
        if not (published := read_published(model.pretrained, model.ignore)).model.vision:
            return published.why_no_tower
        return (
            f"the run began without the tower of {model.pretrained}; to add it, start a new run "
            "from that one with run.start_from and 'model.vision={}'"
        )
    return None


def ignored_keys(section: Json) -> tuple[str, ...]:
    """`model.ignore`, from a section that is not validated yet."""
    ignored = section.get("ignore") or ()
    return tuple(ignored) if isinstance(ignored, list | tuple) else (ignored,)


def _is_fixed(model: Family, key: str, value: object) -> bool:
    """Whether the model's weights would not serve with this value of the key."""
    if key in (*_FIXED, "router"):
        return True
    if key in ("head", "score_padding"):  # A language model can be given a new head.
        return key == "head" and model.head is not None
    if key == "mtp_layers":  # The last ones may be left out.
        return isinstance(value, int) and value > getattr(model, key)
    if key in _FREE or isinstance(getattr(model, key), float):
        return False
    try:
        changed = model.model_validate(model.model_dump() | {key: value})
    except ValidationError:
        return False  # It may suit another key that is given. If not, validation says why.
    return _shapes(changed) != _shapes(model)


def _shapes(model: Family) -> dict[str, tuple[int, ...]]:
    weights = named_weights(jax.eval_shape(lambda: model.build(nnx.Rngs(0))))
    return {name: weight.shape for name, weight in weights.items()}


def overridden_keys(model: Family, name: str) -> Json:
    """The published values of the keys that `model` sets otherwise, such as `vision.max_pixels`."""
    ours = model.model_dump()
    theirs = _as_family(read_config(name, model.ignore), model.family).model_dump()
    if (tower := theirs.pop("vision")) and model.vision and not model.vision.pretrained:
        ours |= {f"vision.{key}": value for key, value in ours["vision"].items()}
        theirs |= {f"vision.{key}": value for key, value in tower.items()}
    unset = ("pretrained", "ignore", *(() if theirs["max_positions"] else ("max_positions",)))
    unset += ("head", "score_padding", "tie_embeddings") if model.head else ()
    return {k: v for k, v in theirs.items() if k not in unset and ours[k] != v}


def read_config(name: str, ignored: tuple[str, ...] = ()) -> Family:
    return read_published(name, ignored).model


def read_published(name: str, ignored: tuple[str, ...] = ()) -> Published:
    repository = Repository(name)
    if (theirs := repository.read_json("config.json")) is None:
        raise UserError(f"{name} has no config.json{_hint(repository)}")
    try:
        return _read(repository, theirs, ignored)
    except Unsupported as error:
        raise UserError(f"config.json of {name}: {error}") from None
    except ValidationError as error:
        raise UserError(f"config.json of {name} gives {first_fault(error, 'model')}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"config.json of {name} has a value of the wrong kind: {error}") from None


def _read(repository: Repository, theirs: Json, ignored: tuple[str, ...]) -> Published:
    section, is_classifier = theirs.pop(_QUANTISED, None), pop_classifier(theirs)
    text, wrapper = _text_part(theirs)
    section = text.pop(_QUANTISED, None) or section
    family = _family(text)
    if claimant := next((each for each in _PUBLISHED if each.hf.claims(text)), None):
        if text.get("architectures") in [[each.hf.architecture] for each in _PUBLISHED]:
            del text["architectures"]
        family = claimant
    is_whole = wrapper is not None and TEXT_ONLY not in ignored
    unread = UNREAD_KEYS.get(theirs["model_type"], ()) if is_whole else ()
    ours = family.hf.read(text, (*ignored, *unread))
    if is_classifier:
        padding = text.get("pad_token_id", ours.get("padding_token"))
        is_token = isinstance(padding, int) and padding >= 0
        ours |= {"head": "score", "score_padding": padding if is_token else None}
        ours |= {"mtp_layers": 0} if "mtp_layers" in ours else {}
    elif wrapper is not None:
        ours["tie_embeddings"] = _is_tied(repository, wrapper, ours["tie_embeddings"])
    # transformers saves a model without its multi-token prediction, and leaves the config as it is.
    names = tensor_names(repository) if ours.get("mtp_layers") else None
    if names and not any(name.startswith("mtp.") or ".eh_proj." in name for name in names):
        ours["mtp_layers"] = 0
    quantisation = Quantisation.read(section) if section and _QUANTISED not in ignored else None
    published = Published(family.model_validate(ours), quantisation, wrapper)
    return _with_tower(repository, published, ours, ignored) if is_whole else published


def _with_tower(
    repository: Repository, text: Published, ours: Json, ignored: tuple[str, ...]
) -> Published:
    """A multimodal model with its tower. If that cannot be had, the text model serves alone."""
    wrapper = text.wrapper
    assert wrapper is not None
    try:
        check_text_model(wrapper["model_type"], text.model, text.model.hf)
    except Unsupported as error:
        cause = f"transformers' {wrapper['model_type']} cannot have {error}"
        if wrapper["model_type"] == "llava":  # It would give other logits for text too.
            raise Unsupported(cause) from None
    else:
        try:
            vision = published_tower(repository, wrapper, ignored)
            return text._replace(model=text.model.model_validate(ours | {"vision": vision}))
        except Unsupported as error:
            cause = str(error)
        except ValidationError as error:
            cause = f"its files give {first_fault(error, 'model')}"
    return text._replace(why_no_tower=f"the tower of {repository.name} was left out: {cause}")


def _text_part(theirs: Json) -> tuple[Json, Json | None]:
    """The text model's settings and, if it is part of a multimodal model, that one's."""
    kind = theirs.get("model_type")
    usual = [each.hf.model_type for each in _PUBLISHED if kind and kind == each.hf.multimodal_type]
    if not (usual or kind == "llava"):
        return theirs, None
    if not isinstance(text := theirs.pop("text_config", {}), dict):
        raise Unsupported("text_config must be an object")
    text = {"model_type": usual[0] if usual else "llama"} | text
    return text if usual else DEFAULT_SIZES.get(text["model_type"], {}) | text, theirs


def _is_tied(repository: Repository, wrapper: Json, inner: bool) -> bool:
    """Where a multimodal model and its text model disagree on tying, the files decide."""
    outer = wrapper.get(_TIED, inner or wrapper["model_type"] in TIED_BY_DEFAULT)
    if outer == inner or (names := tensor_names(repository)) is None:
        return wrapper.get(_TIED, inner)
    return "lm_head.weight" not in map(text_name, names)


def _family(theirs: Json) -> type[Family]:
    kind = theirs.get("model_type")
    for family in _PUBLISHED:
        if kind == family.hf.model_type and family.hf.applies(theirs):
            return family
    kinds = (kind for each in _PUBLISHED for kind in (each.hf.model_type, each.hf.multimodal_type))
    known = [*dict.fromkeys(filter(None, kinds)), "llava"]
    if not isinstance(kind, str):
        raise Unsupported(f"model_type is {kind!r:.80}; it must be {either(known)}")
    nearest = get_close_matches(kind[:80].lower(), known, n=1, cutoff=0.7)
    raise Unsupported(
        f"model_type={kind!r:.80} is not supported. The nearest that is supported is "
        f"{nearest[0] if nearest else _most_alike(theirs)}, and docs/add-family.md shows how to "
        f"add a family. The known types are {either(known)}"
    )


def _most_alike(theirs: Json) -> str:
    """The `model_type` whose settings have the most keys in common with these."""
    given = {*theirs, *(text if isinstance(text := theirs.get("text_config"), dict) else ())}

    def likeness(family: type[Family]) -> float:
        plain = family.model_validate({"layers": 2, "dim": 64, "heads": 4, "vocab_size": 64})
        own = {*family.hf.write(plain)} if plain.why_not_exported() is None else set()
        return len(own & given) / len(own | given)

    return max(_PUBLISHED, key=likeness).hf.model_type


def _hint(repository: Repository) -> str:
    if repository.find("run.json", if_cached=True):
        return ": it is a run folder, so make a model of it with jaxtrain export"
    if repository.find("adapter_config.json", if_cached=True):
        return ": it is an adapter, so merge it with jaxtrain export first"
    return "; name a model in the Hugging Face format"
