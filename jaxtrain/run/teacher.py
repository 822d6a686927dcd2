"""Opens and loads the model that `distill.teacher` names.

A run keeps the teacher's config in its record, and its weights with the checkpoints' constants. So
a resume or a branch has the teacher that the run began with, whatever has become of its source.
"""

import logging
from itertools import groupby, zip_longest

import jax
import numpy as np

from jaxtrain.config import Config
from jaxtrain.config.build import unsharded_state
from jaxtrain.config.load import validate
from jaxtrain.config.schema import amend
from jaxtrain.config.teacher import blamed_on_teacher
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Shape
from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.models.peft.sections import data_section
from jaxtrain.models.peft.weights import open_weights
from jaxtrain.parallel.hosts import check_same, together
from jaxtrain.parallel.offload import from_shards
from jaxtrain.run.load_model import SavedModel, open_model
from jaxtrain.run.run_dir import Record
from jaxtrain.training.state import Params

log = logging.getLogger(__name__)


def with_teacher(config: Config, tokenizer: Tokenizer | None = None, *records: Record) -> Config:
    """The config with its teacher's, if it has one. No weights are read. All processes call it.

    Args:
      tokenizer: the data's, if it is known.
      records: those of the run that is resumed or branched from, whose teacher stands.
    """
    if not (section := config.distill):
        return config
    for record in records:
        if "teacher" in record and record["config"]["distill"]["teacher"] == section.teacher:
            if config.data.patches and not record["config"]["data"].get("patches"):
                break  # That copy may lack its tower, and a new stage loads its teacher anew.
            log.info("The teacher is the copy of %s that the checkpoints have", section.teacher)
            return config.with_teacher(recorded_teacher(record))
    with blamed_on_teacher(config):
        teacher = _as_needed(open_model(section.teacher, (), ()).config, config)
        _check_kind(teacher, config.data.seq_len)
        if config.data.patches:
            _check_pictures(config, teacher)
        together(lambda: _check_vocabulary(config, tokenizer, teacher))
    return config.with_teacher(amend(teacher, train={"dtype": config.train.dtype}))


def recorded_teacher(record: Record) -> Config | None:
    return validate(record["teacher"]) if "teacher" in record else None


def load_teacher(config: Config, shapes: Params | None) -> Params | None:
    """The teacher's weights, placed as `shapes` says, if there is one. All processes call it."""
    if shapes is None or not (config.distill and config.teacher):
        return None
    log.info("Loading the teacher, %s", name := config.distill.teacher)
    with blamed_on_teacher(config):
        saved = open_model(name, (), ())
        own = saved.config if config.teacher.decoder.vision else _without_tower(saved.config)
        if own.model.model_dump() != config.teacher.model.model_dump():
            raise UserError("it is not the model that this run began with; set another run.dir")
        if saved.stored:
            return _read_checkpoint(saved, shapes)
        source = together(lambda: open_weights(own.decoder, own.lora, shapes))
        check_same(f"files of {name}", together(source.fingerprint))
        return together(source.load)


def _read_checkpoint(saved: SavedModel, shapes: Params) -> Params:
    """A block at a time goes by the host, where it is cast, so no device holds it in float32."""

    def placed(values: np.ndarray, like: Shape) -> jax.Array:
        return from_shards(like, lambda index: np.asarray(values[index], like.dtype))

    stored, weights = unsharded_state(saved.config).shapes, Params()
    stored = jax.tree.map(lambda like: Shape(like.shape, like.dtype), stored)
    for _, names in groupby(sorted(shapes), key=lambda name: name.split(".")[:2]):
        some = {name: stored.weights[name] for name in names}
        found = saved.read(stored.with_weights(some)).weights
        weights |= {name: jax.tree.map(placed, found[name], shapes[name]) for name in some}
    return weights


def _as_needed(teacher: Config, config: Config) -> Config:
    """The teacher, less a tower that no picture would reach, unless its patterns may name that."""
    is_kept = config.data.patches or teacher.lora or teacher.train.freeze
    return teacher if is_kept else _without_tower(teacher)


def _without_tower(teacher: Config) -> Config:
    return amend(teacher, model={"vision": None}) if teacher.is_decoder else teacher


def _check_kind(teacher: Config, seq_len: int) -> None:
    if not teacher.is_decoder:
        raise UserError(f"it is a {teacher.model.family}; name a built-in language model")
    if dict(teacher.model).get("head"):
        raise UserError("it is a reward model, which has no logits; name a language model")
    if seq_len > (limit := teacher.decoder.max_positions or seq_len):
        raise UserError(f"it has {limit} positions, and data.seq_len={seq_len}; lower that")


def _check_pictures(config: Config, teacher: Config) -> None:
    """Refuses a teacher that would not read the student's patches and tokens as its own."""
    if (theirs := teacher.decoder.vision) is None:
        raise UserError(
            "it has no vision tower, and the data has pictures; name a vision-language model"
        )
    assert config.decoder.vision
    form, other = config.decoder.vision.picture_format(), theirs.picture_format()
    # A tower that keeps a picture's shape takes any size, and only `pad` shows the fill.
    unused = {"min_pixels", "max_pixels", "placeholder"}
    unused |= {"native": {"image_size", "fill"}, "pad": set()}.get(form.resize, {"fill"})
    for key, ours, found in zip(form._fields, form, other, strict=True):
        if ours != found and key not in unused:
            raise UserError(
                f"it takes pictures with {key}={found!r}, and the student with {key}={ours!r}; "
                "both read the same patches, so use a teacher of the student's family"
            )


def _check_vocabulary(config: Config, ours: Tokenizer | None, teacher: Config) -> None:
    """Refuses a teacher whose ids are other tokens. Rows that no token has may differ."""
    rows, size = teacher.decoder.vocab_size or 0, getattr(config.model, "vocab_size", None)
    if not ours and config.pretrained:
        own = data_section(config.pretrained, config.lora_init)
        ours = load_tokenizer(DataConfig(**own)) if "tokenizer" in own else None
    if ours:
        _check_tokens(ours, teacher.data)
    elif size and size != rows:
        raise UserError(
            f"it has {rows} tokens and the student {size}, and no tokenizer shows that their ids "
            "agree; set data.tokenizer, or use a teacher with the student's vocabulary"
        )
    if size and size > rows:
        fix = "use a teacher with as many" if config.pretrained else f"set model.vocab_size={rows}"
        raise UserError(
            f"it has {rows} logits, which leave some of the student's {size} free; {fix}"
        )


def _check_tokens(ours: Tokenizer, data: DataConfig) -> None:
    if data.tokenizer is None:
        raise UserError(
            f"it has no tokenizer.json to show that its ids are those of {ours.name}; put its own "
            "beside its weights"
        )
    theirs = load_tokenizer(data)
    pairs = zip_longest(*(each.spell(range(each.vocab_size)) for each in (theirs, ours)))
    for index, pair in enumerate(pairs):
        if pair[0] != pair[1]:
            found, expected = ("no token" if token is None else repr(token) for token in pair)
            raise UserError(
                f"it has another vocabulary than the student: the id {index} is {found:.60} in "
                f"its tokenizer, and {expected:.60} in {ours.name}; use a teacher and a student "
                "that share a tokenizer"
            )
