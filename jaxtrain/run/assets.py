"""A run's pretrained weights, and the files that go with them: tokenizer and generation config.

A run keeps its own copy of those, so that it can be used and exported once their sources are gone.
"""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path

from jaxtrain.config import Config
from jaxtrain.core.errors import UserError
from jaxtrain.core.files import write_atomically
from jaxtrain.core.hub import Repository
from jaxtrain.core.types import Json
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.data.user_source import Dataset
from jaxtrain.models.families.base import Family
from jaxtrain.models.hf.files import weight_files
from jaxtrain.models.hf.mapping import COPIED_KEYS
from jaxtrain.models.hf.multimodal import PROCESSOR_FILES, TEXT_ONLY
from jaxtrain.models.hf.packaging import PACKAGING
from jaxtrain.models.hf.provenance import fingerprint_of, origin_of
from jaxtrain.models.hf.wrappers import PROCESSOR
from jaxtrain.models.new_tokens import Pieces
from jaxtrain.models.peft.sections import data_section, tokenizer_of
from jaxtrain.models.peft.weights import open_weights
from jaxtrain.models.pretrained import overridden_keys
from jaxtrain.models.pretrained_weights import PretrainedWeights, load_tower
from jaxtrain.parallel.hosts import check_same, from_primary, together
from jaxtrain.run.run_dir import RunFolder
from jaxtrain.training.state import Params

log = logging.getLogger(__name__)

CONFIG, GENERATION, CLASSES = "config.json", "generation_config.json", "classes.json"
TRAINING = "jaxtrain.json"
"""In a run's export: its step, its objective and how its data was cut into sequences."""
TOWER_ORIGIN = "tower.json"
"""Among a run's assets: the provenance of the weights of `model.vision.pretrained`."""


def load_pretrained(config: Config, shapes: Params) -> tuple[Params, PretrainedWeights | None]:
    """The weights that the config names, and `model.pretrained`'s source. All processes call it."""
    tower: Params = {}
    if joined := joined_tower_name(config):
        log.info("Loading the tower of %s", joined)
        check_same(f"files of {joined}", together(lambda: fingerprint_of(Repository(joined))))
        tower = together(lambda: load_tower(config.decoder, shapes))
    if not (isinstance(model := config.model, Family) and (name := model.pretrained)):
        return tower, None
    log.info("Loading %s", name)
    for key, value in from_primary(lambda: overridden_keys(model, name)).items():
        log.info("model.%s is %s, where %s has %s", key, attrgetter(key)(model), name, value)
    pieces = together(lambda: _new_pieces(config, name)) if config.data.new_tokens else {}
    source = together(lambda: open_weights(model, config.lora, shapes, pieces))
    names = " and ".join(filter(None, (name, config.lora_init)))
    check_same(f"files of {names}", together(source.fingerprint))
    return together(source.load) | tower, source


def joined_tower_name(config: Config) -> str | None:
    """`model.vision.pretrained`, or None for a model that has no such key."""
    return vision.pretrained if (vision := getattr(config.model, "vision", None)) else None


def is_exported_as_text(config: Config, is_trained: bool) -> bool:
    """Whether an export leaves any tower out. A reward model that is trained on text has none."""
    model = config.decoder
    scores_text = model.head and (not model.vision or (is_trained and not config.data.patches))
    return bool(scores_text or TEXT_ONLY in model.ignore)


def _new_pieces(config: Config, model: str) -> Pieces:
    """The pieces of the new tokens that the model lacks. `data.tokenizer` may lack others too."""
    spec = Repository(tokenizer_of(model, config.lora_init)).read_json("tokenizer.json") or {}
    own = {token["id"]: token["content"] for token in spec.get("added_tokens") or ()}
    tokenizer = load_tokenizer(config.data)
    return {
        i: ids for i, ids in tokenizer.new_pieces.items() if own.get(i) != tokenizer.new_tokens[i]
    }


def write_assets(
    folder: RunFolder, config: Config, corpus: Corpus | Dataset, source: PretrainedWeights | None
) -> None:
    """Fills a new run's `assets/`, and records where its pretrained weights came from."""
    tokenizer = corpus.tokenizer
    if isinstance(corpus, Corpus):
        corpus.save_tokenizer(folder.assets)
    elif config.data.source == "images":
        write_json(folder.assets / CLASSES, {"classes": corpus.train.source.classes})
    elif (name := config.pretrained) and "tokenizer" in (
        own := data_section(name, config.lora_init)
    ):
        tokenizer = load_tokenizer(DataConfig(**own))
        tokenizer.save(folder.assets)
    if isinstance(config.model, Family):
        write_settings(folder.assets, config, tokenizer, source)
    if source:
        write_json(folder.origin, source.origin())
    if name := joined_tower_name(config):
        files = weight_files(repository := Repository(name))
        write_json(folder.assets / TOWER_ORIGIN, origin_of(repository, files, None))


def write_settings(
    folder: Path, config: Config, tokenizer: Tokenizer | None, source: PretrainedWeights | None
) -> None:
    """Writes the generation config, and the part of `config.json` that the model does not give."""
    carried: Json = {"bos_token_id": None, "eos_token_id": None}
    if name := config.pretrained:
        theirs = Repository(name).read_json(CONFIG) or {}
        keys = [key for key in COPIED_KEYS if key not in config.decoder.ignore]
        text = theirs.get("text_config", {}) if source and source.published.wrapper else {}
        own = {key: text[key] for key in keys if key in text}
        outer = {key: theirs[key] for key in keys if key in theirs}
        whole = carried | own | {k: v for k, v in outer.items() if v is not None or not text}
        carried = own if source and source.packaging.wrapper else whole
        generation = published_assets(name, config.lora_init).read_json(GENERATION) or dict(whole)
    else:
        if tokenizer:
            carried = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
        generation = dict(carried)
    if tokenizer:
        # A base model that is tuned to chat ends its turns with a token that it did not stop on.
        known = _ids(generation.get("eos_token_id"))
        if added := sorted(tokenizer.stop_ids - {*known}):
            generation["eos_token_id"] = known + added
    # With this mark, transformers may make the generation config again from `config.json`.
    generation.pop("_from_model_config", None)
    write_json(folder / CONFIG, carried | {"dtype": source.dtype if source else "float32"})
    write_json(folder / GENERATION, {k: v for k, v in generation.items() if v is not None})
    if source and name:
        write_json(folder / PACKAGING, asdict(source.packaging))
        if source.packaging.wrapper:
            _copy_processor(Repository(name), folder)


def _copy_processor(model: Repository, folder: Path) -> None:
    for name in PROCESSOR_FILES:
        if path := model.find(name, if_cached=True):
            shutil.copyfile(path, folder / name)
    if (folder / "chat_template.jinja").exists():
        # The processor would take these templates, and not the one that the model was trained with.
        (folder / "chat_template.json").unlink(missing_ok=True)
        with suppress(UserError):  # A file that is no JSON has none.
            settings = model.read_json(PROCESSOR, if_cached=True) or {}
            if settings.pop("chat_template", None):
                write_json(folder / PROCESSOR, settings)


def published_assets(model: str, adapter: str | None) -> Repository:
    """The folder with the generation config: the adapter's if it has one of its own."""
    if adapter and (own := Repository(adapter)).has(GENERATION, if_cached=True):
        return own
    return Repository(model)


def stop_ids(assets: Repository, tokenizer: Tokenizer) -> set[int]:
    return tokenizer.stop_ids | {*_ids((assets.read_json(GENERATION) or {}).get("eos_token_id"))}


def write_json(path: Path, tree: Json) -> None:
    write_atomically(path, json.dumps(tree, indent=2, sort_keys=True) + "\n")


def _ids(value: object) -> list[int]:
    return [i for i in (value if isinstance(value, list) else [value]) if isinstance(i, int)]
