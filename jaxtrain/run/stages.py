"""Training in stages: a run takes another's weights, and trains other parts of them."""

import jax.numpy as jnp
import numpy as np

from jaxtrain.config import Config
from jaxtrain.config.build import unsharded_state
from jaxtrain.config.trained import new_parts, scope_of, trained_rows
from jaxtrain.core.errors import UserError
from jaxtrain.core.patterns import TEXT, Scope, part_of
from jaxtrain.core.types import Shape
from jaxtrain.models.lora import is_adapter, token_adapter_path
from jaxtrain.models.new_tokens import with_new_rows
from jaxtrain.models.peft.limits import STAGED
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.models.pretrained_weights import place
from jaxtrain.parallel.hosts import from_primary
from jaxtrain.run.assets import write_json
from jaxtrain.run.changes import Change
from jaxtrain.run.find_checkpoint import StoredStep
from jaxtrain.run.run_dir import Record, RunFolder
from jaxtrain.training.state import Params, TrainState

_FREE = ("train.freeze", "lora.also_train", "optimizer.", "islands.", "precision.published")
_ROWS = ".token_adapter.table"


def is_new_stage(config: Config, before: Config) -> bool:
    """Whether a run trains other weights than the one that it starts from."""

    def trained(each: Config) -> tuple:
        also = {*each.lora.also_train} if each.lora else None
        return {*each.train.freeze}, also, scope_of(each) is Scope.TOWER

    return trained(config) != trained(before)


def gains_tower(config: Config, before: Config) -> bool:
    return scope_of(before) is Scope.PLAIN and scope_of(config) is Scope.TOWER


def is_free_in_stage(change: Change, config: Config, before: Config) -> bool:
    """Whether a new stage may make this change, since it keeps nothing but the weights."""
    if change.key.startswith("lora.") and not before.lora:
        return change.key != "lora.init"
    if change.key.startswith(("model.vision", "model.vocab_size", "data.new_token")):
        return gains_tower(config, before)
    return change.key.startswith(_FREE) or (change.key == "precision.frozen" and not change.old)


def check_new_parts(config: Config, origin: Record) -> None:
    """Refuses a new run that would leave a random tower or projector in a pretrained model."""
    if scope_of(config) is Scope.PLAIN or (origin and origin["config"]["model"].get("vision")):
        return  # The other run has trained them.
    vision = config.decoder.vision
    if not ((config.pretrained or (vision and vision.pretrained)) and (parts := new_parts(config))):
        return
    if not config.data.trains_on_pictures:
        raise UserError(
            "model.vision adds a new projector, and the data has no picture to train it on; check "
            "data.train, or set model.vision=null"
        )
    trained = {*map(part_of, unsharded_state(config).shapes.params)}
    if part := next((part for part in parts if part not in trained), None):
        raise UserError(
            f"the {part} is new, and train.freeze would leave it random; take that pattern out, "
            "or name a run that has trained it in run.start_from"
        )


def note_stage(folder: RunFolder, source: StoredStep) -> None:
    """Records that the weights are no longer the pretrained ones. All processes call it."""
    trained = (path for path, field in source.fields().items() if field == "params")
    is_changed = any(path.endswith(_ROWS) or not is_adapter(path) for path in trained)

    def write() -> None:
        if is_changed and (origin := folder.read_origin()):
            write_json(folder.origin, origin | {STAGED: str(source.run.path)})

    from_primary(write)


def carried_weights(
    source: StoredStep, config: Config, before: Config, shapes: TrainState
) -> Params:
    """The other run's weights, placed as `shapes` says. New adapters and a new tower are absent."""
    fields, wanted = source.fields(), shapes.weights
    for path in sorted(fields.keys() ^ wanted.keys()):
        is_new = is_adapter(path) or (gains_tower(config, before) and part_of(path) != TEXT)
        if not (path.endswith(_ROWS) or (is_new and path in wanted)):
            raise UserError(
                f"of run.start_from={config.run.start_from} and this run, only one has {path}; "
                "give them the same model"
            )
    paths = [path for path in wanted if path in fields and not path.endswith(_ROWS)]
    is_grown = config.is_decoder and config.decoder.vocab_size != before.decoder.vocab_size

    def is_converted(path: str) -> bool:
        if path.endswith(".table") and path != "positions.table":
            return is_grown or token_adapter_path(path) in fields
        return is_packed(wanted[path]) == (f"{fields[path]}/{path}" in source.grids)

    converted = {path: wanted[path] for path in paths if is_converted(path)}
    weights = source.read_weights(
        shapes.with_weights({path: wanted[path] for path in paths if path not in converted})
    )
    for path, like in converted.items():
        values = _on_host(source, path, shapes)
        if (rows := token_adapter_path(path)) != path and rows in fields:
            # Any rows that this run trains apart start at 0, from the table with these.
            values[[*trained_rows(before)]] += _on_host(source, rows, shapes)
        if is_grown and path.endswith(".table"):
            old, new = (each.decoder.vocab_size or 0 for each in (before, config))
            values = with_new_rows(values[:old], new, {})
        weights[path] = place(values.__getitem__, like)
    return weights


def _on_host(source: StoredStep, path: str, shapes: TrainState) -> np.ndarray:
    """One stored weight, in float32."""
    if not (grid := source.grids.get(f"{source.fields()[path]}/{path}")):
        raise UserError(
            f"{source.run.path} has {path} quantised, and this run would train it; take the "
            "weights alone with jaxtrain export and model.pretrained"
        )
    one = {path: Shape(grid.shape, jnp.dtype(grid.dtype))}
    found = source.read_weights(shapes.with_weights({})._replace(params=one))
    return np.array(found[path], np.float32)
