"""From a PEFT adapter to our `model`, `lora` and `data` sections."""

import logging

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.patterns import by_layer, select
from jaxtrain.core.types import Json
from jaxtrain.models.hf.files import INDEX, SINGLE
from jaxtrain.models.lora import LOOKUPS, PATCHES, LoraConfig, by_path
from jaxtrain.models.peft.adapter import PeftAdapter, layer_of
from jaxtrain.models.peft.config import CONFIG, PeftConfig
from jaxtrain.models.pretrained import read_config

log = logging.getLogger(__name__)


def is_peft_adapter(name: str) -> bool:
    """Whether a folder or a hub name holds an adapter, and no whole model."""
    if not (folder := Repository(name)).has(CONFIG, if_cached=True):
        return False
    if is_whole := any(folder.has(file, if_cached=True) for file in (INDEX, SINGLE)):
        log.warning("%s is read as a whole model; to add its adapter, name it in lora.init", name)
    return not is_whole


def base_name(adapter: str) -> str:
    """The model that an adapter names as its base, as `model.pretrained` would have it."""
    config = PeftConfig.read(Repository(adapter))
    if not (name := config.base_model_name_or_path):
        raise UserError(f"{CONFIG} of {adapter} has no base_model_name_or_path")
    name = name.replace("$", "$$")  # Another's file names none of this machine's variables.
    if config.revision and Repository(name).is_on_hub:
        name += "@" + config.revision.replace("$", "$$")
    return name


def found_base(adapter: str) -> str:
    """`base_name`, or a refusal that says how to name another if that model cannot be read."""
    PeftConfig.read(Repository(adapter))  # Its faults are not the base's.
    try:
        read_config(name := base_name(adapter), ("vision_config",))
    except UserError as error:
        raise UserError(
            f"the base model of {adapter} cannot be read: {error}. Name it with "
            f"model.pretrained=BASE and, to train, the adapter with lora.init={adapter}"
        ) from None
    return name


def model_section(adapter: PeftAdapter, model: Json, given: Json) -> Json:
    """The base's `model` section, with the tables and the head as the adapter leaves them."""
    if adapter.config.has_score_head:
        model = model | {"head": "score"}
        if given.get("score_padding") is None and (padding := _padding(adapter.folder)) is not None:
            model["score_padding"] = padding
    if model.get("head"):
        return model | {"vocab_size": adapter.vocab_size}
    if not (is_tied := adapter.is_tied) and given.get("tie_embeddings"):
        raise UserError(
            f"model.tie_embeddings=true, and under {adapter.folder.name} the head is not the "
            "embedding; remove that key"
        )
    tie_embeddings = is_tied and model["tie_embeddings"]
    return model | {"vocab_size": adapter.vocab_size, "tie_embeddings": tie_embeddings}


def _padding(folder: Repository) -> int | None:
    """The id of the padding token of an adapter's own tokenizer, by which TRL finds the end."""
    token = (folder.read_json("tokenizer_config.json", if_cached=True) or {}).get("pad_token")
    token = token.get("content") if isinstance(token, dict) else token
    spec = folder.read_json("tokenizer.json", if_cached=True) if token else None
    added = (spec or {}).get("added_tokens") or ()
    return next((each["id"] for each in added if each["content"] == token), None)


def lora_section(adapter: PeftAdapter, given: LoraConfig, model: Json) -> Json:
    """The adapter's `lora` section. `given` may set dropout, and train more weights or tokens."""
    has_output = not (model["tie_embeddings"] or model.get("head"))
    config, tied = adapter.config, set() if has_output else {"output", "output.table"}
    targets = {layer_of(k): each for each in adapter.targets.values() for k in each.tensor.parts}
    targets = {layer: each for layer, each in targets.items() if layer not in tied}
    ranks = {k: each.rank for k, each in targets.items() if each.rank != config.r}
    alphas = {k: each.alpha for k, each in targets.items() if each.alpha != config.lora_alpha}
    fixed: Json = {"rank": config.r, "alpha": float(config.lora_alpha), "rslora": config.use_rslora}
    fixed |= {"dora": config.use_dora, "ranks": ranks or None, "alphas": alphas or None}
    fixed |= {"targets": by_layer(targets, adapter.layers)}

    def agrees(key: str, value: Json) -> bool:
        if key == "targets":
            left_out = tied | ({*LOOKUPS, PATCHES} - {*value})
            layers = [layer for layer in adapter.layers if layer not in left_out]
            return select(value, layers, "lora.targets", adapter.scope) == targets.keys()
        if key in ("ranks", "alphas"):
            return by_path(value, targets, f"lora.{key}", adapter.scope) == (fixed[key] or {})
        return bool(value == fixed[key])

    asked = given.model_dump(exclude_unset=True)
    for key in fixed.keys() & asked.keys():
        if not agrees(key, asked[key]):
            raise UserError(
                f"lora.{key}={asked[key]!s:.80}, and {adapter.folder.name} has "
                f"{fixed[key]!s:.200}; remove that key, or first set lora=null"
            )
    trained = [*given.also_train, *(name for name in adapter.trained if name not in tied)]
    more: Json = {"also_train": [*dict.fromkeys(trained)]}
    if ids := [token for own, _ in adapter.rows.values() for token in own]:
        if given.tokens == ():
            raise UserError(f"lora.tokens=[], and {adapter.folder.name} has rows; remove that key")
        more["tokens"] = [*dict.fromkeys([*ids, *(given.tokens or ())])]
    return fixed | {"dropout": float(config.lora_dropout)} | asked | more


def tokenizer_of(base: str, adapter: str | None) -> str:
    """The folder with the model's tokenizer: the adapter's if it has one of its own."""
    if adapter is None:
        return base
    folder = Repository(adapter)
    settings = folder.read_json("tokenizer_config.json", if_cached=True) or {}
    files = (folder.has(file, if_cached=True) for file in ("tokenizer.json", "added_tokens.json"))
    return adapter if "chat_template" in settings or any(files) else base


def data_section(base: str, adapter: str | None) -> Json:
    """The model's tokenizer, if it has one, and a chat template that the adapter has without."""
    if (name := tokenizer_of(base, adapter)) != base:
        return {"tokenizer": name}
    section = {"tokenizer": base} if Repository(base).find("tokenizer.json") else {}
    if adapter and (template := Repository(adapter).find("chat_template.jinja", if_cached=True)):
        section["chat_template"] = str(template).replace("$", "$$")
    return section
