"""Puts several adapters on one base model, so that their requests can share a batch."""

import logging
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from jaxtrain.config.build import build_abstract_state
from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.models.generation.adapters import stack
from jaxtrain.models.hf.provenance import fingerprint_of, has_weights, hub_commit
from jaxtrain.models.layers.linear import LoraAdapter
from jaxtrain.models.layers.weights import Module
from jaxtrain.models.lora import adapters_of, is_adapter
from jaxtrain.models.peft.sections import base_name, is_peft_adapter, tokenizer_of
from jaxtrain.models.peft.weights import AdaptedWeights, open_weights
from jaxtrain.parallel.hosts import together
from jaxtrain.run.find_checkpoint import find_step
from jaxtrain.run.load_model import SavedModel, is_only_for_training, open_model
from jaxtrain.run.vocab_checks import check_tokenizer

log = logging.getLogger(__name__)


def stack_adapters(base: SavedModel, module: Module, mesh: Mesh, names: Sequence[str]) -> Module:
    """`module`, which has the weights of `base`, with these PEFT adapters or LoRA runs on it.

    They are numbered from 1, as `Writer.complete` takes them. All processes call it.
    """
    if base.stored or base.config.lora or not base.config.pretrained:
        raise UserError(
            f"adapters go on the pretrained model that they were trained on, and {base.name} is a "
            "run or an adapter; load that model, or this one's export"
        )
    adapters = [_read(base, mesh, name) for name in names]
    with jax.set_mesh(mesh):
        return stack(module, adapters)


def _read(base: SavedModel, mesh: Mesh, name: str) -> dict[str, LoraAdapter]:
    overrides = []
    if not find_step(name):
        together(lambda: _check_named_base(base, name))
        overrides = [
            f"model.pretrained={base.name}",
            f"model.ignore={[*base.config.decoder.ignore]}",
        ]
    saved = open_model(name, overrides, ())
    together(lambda: _check_model(base, saved))
    abstract = build_abstract_state(saved.config, mesh)
    shapes = abstract.shapes
    for path in sorted({*shapes.params, *filter(is_adapter, shapes.weights)}):
        if (
            not (path.startswith(("blocks.", "tower.", "projector.")) and is_adapter(path))
            or ".experts." in path
        ):
            raise _cannot_share(name, f"trains {path}")
    if saved.stored:
        own = shapes.with_weights({k: v for k, v in shapes.weights.items() if is_adapter(k)})
        weights = together(lambda: saved.read(own)).weights
    else:
        source = together(
            lambda: open_weights(saved.config.decoder, saved.config.lora, shapes.weights)
        )
        assert isinstance(source, AdaptedWeights)
        _check_replaced(name, source.replaced)
        weights = together(source.load_adapters)
    return adapters_of(abstract.model(shapes.weights | weights))


def _check_named_base(base: SavedModel, name: str) -> None:
    """Refuses a PEFT adapter that names another base. A copy of the hub's model may stand in."""
    if not is_peft_adapter(name):
        raise UserError(f"{name} is neither a PEFT adapter nor a run; name one of those")
    ours = Repository(base.name)
    try:
        theirs = Repository(base_name(name))
    except UserError as error:
        return log.warning("Only its shapes show that %s is for %s: %s", name, base.name, error)
    if ours.is_on_hub != theirs.is_on_hub:
        return log.warning("%s was trained on %s, which %s is taken for", name, theirs.id, ours.id)
    if ours.is_on_hub:
        is_same = ours.id.lower() == theirs.id.lower()
        is_same = is_same and (not theirs.revision or hub_commit(ours) == hub_commit(theirs))
    else:
        is_same = ours.id == theirs.id or fingerprint_of(ours) == fingerprint_of(theirs)
    if not is_same:
        raise UserError(f"{name} was trained on {theirs.name}, not {base.name}; load that model")


def _check_model(base: SavedModel, saved: SavedModel) -> None:
    """Refuses an adapter whose model, without it, is not the base."""
    name, config = saved.name, saved.config
    if not (config.lora and config.pretrained):
        raise UserError(f"{name} was not trained with lora on a pretrained model; load it alone")
    if run := saved.run:
        if not ((origin := run.read_origin()) and has_weights(Repository(base.name), origin)):
            raise UserError(
                f"{name} was trained on {config.pretrained}, and {base.name} has other weights; "
                "load that model"
            )
        _check_replaced(name, origin.get("lora_init", {}).get("replaced", ()))
    home = saved.assets if run else Repository(tokenizer_of(base.name, name))
    try:
        check_tokenizer(base.config.data, home)
    except UserError:
        raise _cannot_share(name, "has a tokenizer or a chat template of its own") from None
    ours, theirs = base.config.model.model_dump(), config.model.model_dump()
    free = {"pretrained", "ignore", "max_positions"}
    if theirs.get("vision") is None:  # It was trained on the text model alone.
        free.add("vision")
    for key in sorted(ours.keys() - free):
        if ours[key] != theirs.get(key) and not is_only_for_training(key):
            raise _cannot_share(name, f"has model.{key}={theirs.get(key)}")
    if not run and config.data.chat_template:
        raise _cannot_share(name, "has a chat_template.jinja of its own")
    if narrow := config.precision.first_set("frozen", "matmul"):
        raise _cannot_share(name, f"was trained with precision.{narrow}")
    if saved.stored and theirs.get("bias_rate"):
        raise _cannot_share(name, "has moved the routers' biases, by model.bias_rate")


def _check_replaced(name: str, replaced: Sequence[str]) -> None:
    if replaced:
        raise _cannot_share(name, f"has a {replaced[0]} of its own")


def _cannot_share(name: str, cause: str) -> UserError:
    return UserError(
        f"{name} {cause}, and adapters that share a batch may only change the blocks' linear "
        "layers; load it alone"
    )
