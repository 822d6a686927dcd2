"""Tells whether a run's reward models, which no checkpoint holds, are still the same ones."""

from functools import partial

from jaxtrain.config import Config
from jaxtrain.core.errors import OtherRun
from jaxtrain.core.hub import Repository
from jaxtrain.core.types import Json
from jaxtrain.data.cache import hash_of
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.hf.files import weight_files
from jaxtrain.models.hf.provenance import has_weights, origin_of
from jaxtrain.models.peft.weights import adapter_digest
from jaxtrain.parallel.hosts import from_primary, together
from jaxtrain.run.load_model import SavedModel
from jaxtrain.run.reward_model import find_reward_model, model_entries
from jaxtrain.run.run_dir import Record


def reward_origins(config: Config, earlier: Record) -> dict[str, Json]:
    """What identifies each reward model, for the run's record. All processes call it.

    One that has changed since the `earlier` record, under the same name and `args`, is refused.
    """
    origins, known = {}, earlier.get("reward_models", {})
    for entry in model_entries(config):
        saved = together(partial(find_reward_model, entry, config.train.dtype))
        key = f"{entry.model} {hash_of(entry.args)}" if entry.args else entry.source
        if not (origin := from_primary(partial(_origin, saved, known.get(key)))):
            raise OtherRun(
                f"the reward model {entry.model} has other weights or another tokenizer than the "
                f"run in {config.run.dir} began with; put it back, name either the old or the new "
                "one by a path of its own in grpo.rewards, or set another run.dir"
            )
        origins[key] = origin
    return origins


def _origin(saved: SavedModel, before: Json | None) -> Json | None:
    """The model's origin, or None if that is not `before`."""
    config = saved.config
    origin: Json = {"tokenizer": load_tokenizer(config.data).fingerprint}
    if saved.stored:
        origin["checkpoint"] = [saved.stored.step, saved.stored.checkpoint.label.attempt]
    else:
        base = Repository(config.pretrained or saved.name)
        if before and not ("weights" in before and has_weights(base, before["weights"])):
            return None
        origin["weights"] = (
            before["weights"] if before else origin_of(base, weight_files(base), None)
        )
        origin["adapter"] = config.lora_init and adapter_digest(Repository(config.lora_init))
    return origin if before in (None, origin) else None
