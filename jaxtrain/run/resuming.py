"""Which changes of the config and the inputs a run may go on with, and which are refused."""

import json
import logging
from contextlib import suppress

from jaxtrain.config import Config
from jaxtrain.config.tree import Tree
from jaxtrain.core.errors import OtherRun, UserError
from jaxtrain.core.files import explain_os_errors
from jaxtrain.core.hub import Repository
from jaxtrain.core.types import Json
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.streams.text import StreamedCorpus
from jaxtrain.data.user_source import Dataset
from jaxtrain.models.hf.provenance import has_weights, hub_commit, stamps
from jaxtrain.models.peft.weights import adapter_digest
from jaxtrain.run.assets import TOWER_ORIGIN, joined_tower_name, write_json
from jaxtrain.run.changes import (
    DATA_ORDER_KEYS,
    Change,
    alters_state,
    changes,
    changes_as_asked,
    has_other_held_out,
)
from jaxtrain.run.run_dir import Record, RunFolder

log = logging.getLogger(__name__)

_NEUTRAL_SECTIONS = (
    *("mesh.", "pipeline.", "memory.", "log.", "checkpoint.", "profile.", "sample.", "faults."),
)
_ADVICE = "set another run.dir, or delete the folder to start again"


def check_resume(
    folder: RunFolder, record: Record, config: Config, asked: Tree, corpus: Corpus | Dataset
) -> None:
    """Refuses to go on with a run whose state, data or first weights were others."""
    changed = changes(record, config, asked)
    fixed = (*DATA_ORDER_KEYS, "run.start_from")
    refused = [c for c in changed if alters_state(c, config) or c.key.startswith(fixed)]
    is_mended = isinstance(corpus, StreamedCorpus) and corpus.can_go_on_from(record["data"])
    if not (record["data"] in corpus.digests or is_mended or any(c.is_asked for c in refused)):
        keys = [c.key for c in changed if c.is_asked and c.key.startswith("data.")]
        cause = " and ".join(keys) or "the training data, or the tokenizer,"
        if not keys and has_other_held_out(record, corpus):
            cause = "the content of data.train or data.eval, or the tokenizer,"
        raise OtherRun(
            f"{folder.path} holds a run on other tokens or examples: {cause} has changed; {_ADVICE}"
        )
    if refused:
        key, old, new, is_asked = refused[0]
        source = ""
        if not is_asked and tuple(key.split(".")) in config.keys_of_pretrained:
            source = f", from the config.json of model.pretrained={config.pretrained}"
            source = f", from the adapter {config.lora_init}" if key.startswith("lora.") else source
        raise OtherRun(
            f"{folder.path} holds a run with {key}={old}, and this one has {key}={new}{source}; "
            f"{_ADVICE}"
        )
    _check_folder_weights(folder, config)
    _check_adapter(folder, config, is_on_hub=False)
    _check_tower(folder, config, is_on_hub=False)


def check_finished(
    folder: RunFolder, record: Record, config: Config, asked: Tree, corpus: Corpus | Dataset
) -> None:
    """Refuses to let a finished run's result pass for that of other settings or inputs."""
    for key, old, new, _ in changes_as_asked(record, config, asked):
        if not key.startswith(_NEUTRAL_SECTIONS):
            raise OtherRun(
                f"{config.run.dir} holds a finished run with {key}={old}; for {key}={new}, set "
                "another run.dir, or make this run longer"
            )
    if record["data"] not in corpus.digests:
        raise OtherRun(
            f"{config.run.dir} holds a finished run, and a file of data.train has changed since; "
            "set another run.dir, or make this run longer"
        )
    if has_other_held_out(record, corpus):
        raise OtherRun(
            f"{config.run.dir} holds a finished run, and the content of data.eval has changed "
            f"since; use jaxtrain eval {config.run.dir} data.eval=FILE, set another run.dir, "
            "or make this run longer"
        )
    _check_hub_weights(folder, config)
    _check_adapter(folder, config, is_on_hub=True)
    _check_tower(folder, config, is_on_hub=True)


def note_changes(
    record: Record, config: Config, asked: Tree, corpus: Corpus | Dataset, step: int
) -> list[Json]:
    """Logs what is different from `step` on, and gives it as entries for the record."""
    changed = changes_as_asked(record, config, asked)
    is_named = any(change.key.startswith("data.eval") for change in changed)
    if has_other_held_out(record, corpus) and not is_named:
        old, new = (f"content {d!s:.8}" for d in (record["eval_data"], corpus.eval_digest))
        changed.append(Change("data.eval", old, new, True))
    if record["data"] not in corpus.digests:
        old, new = (f"content {digest[-8:]}" for digest in (record["data"], corpus.digest))
        changed.append(Change("data.train", old, new, True))
    for each in changed:
        log.info("From step %d, %s is %s and no longer %s", step, each.key, each.new, each.old)
    return [{"step": step, "key": c.key, "from": c.old, "to": c.new} for c in changed]


def _check_folder_weights(folder: RunFolder, config: Config) -> None:
    """Refuses a resume whose `model.pretrained` folder now has other weights. It may have none."""
    model, origin = _source(folder, config)
    if not model or model.is_on_hub or not (found := stamps(model)):
        return
    if not has_weights(model, origin):
        raise _other_weights(folder, f"model.pretrained={model.name}")
    if origin.get("stamps", found) != found:
        # The files were touched or copied, and need not be read again at the next start.
        with explain_os_errors(f"write {folder.origin}"):
            write_json(folder.origin, origin | {"stamps": found})


def _check_hub_weights(folder: RunFolder, config: Config) -> None:
    """Refuses a finished run whose hub model has changed. An upload ends no run under way."""
    model, origin = _source(folder, config)
    if not (model and model.is_on_hub):
        return
    is_same = True
    with suppress(UserError):  # The hub is out of reach.
        is_same = hub_commit(model) == origin["commit"] or has_weights(model, origin)
    if not is_same:
        raise _other_weights(folder, f"model.pretrained={model.name}")


def _check_adapter(folder: RunFolder, config: Config, is_on_hub: bool) -> None:
    """Refuses a run whose `lora.init`, if it is in that kind of place, now has other weights."""
    if (name := config.lora_init) and (before := _source(folder, config)[1].get("lora_init")):
        adapter = Repository(name)
        if adapter.is_on_hub == is_on_hub and adapter_digest(adapter) != before["sha256"]:
            raise _other_weights(folder, f"the adapter {name}")


def _check_tower(folder: RunFolder, config: Config, is_on_hub: bool) -> None:
    """As `_check_adapter`, for `model.vision.pretrained`. Its weights may be gone."""
    name, path = joined_tower_name(config), folder.assets / TOWER_ORIGIN
    if not (name and path.exists()) or config.run.start_from:
        return
    origin, tower, is_same = json.loads(path.read_bytes()), Repository(name), True
    with suppress(UserError):
        if tower.is_on_hub == is_on_hub:
            is_pinned = is_on_hub and hub_commit(tower) == origin["commit"]
            is_same = is_pinned or has_weights(tower, origin)
    if not is_same:
        raise _other_weights(folder, f"model.vision.pretrained={name}")


def _source(folder: RunFolder, config: Config) -> tuple[Repository | None, Json]:
    """Where the run took its first weights from, if it loaded any, and its record of them."""
    name, origin = config.pretrained, folder.read_origin()
    if not (name and origin) or config.run.start_from:
        return None, {}
    return Repository(name), origin


def _other_weights(folder: RunFolder, source: str) -> OtherRun:
    return OtherRun(
        f"{folder.path} holds a run that began from other weights than {source} has now; set "
        f"another run.dir to train the new ones, and add run.start_from={folder.path} to go on "
        "with the old"
    )
