"""What a run would do, found without its devices, for `jaxtrain plan` and `jaxtrain schedule`."""

import logging
from collections.abc import Sequence

import jax

from jaxtrain.config import Config, auto, load_config
from jaxtrain.config.build import unsharded_state
from jaxtrain.config.load import CONFIGS, with_overrides
from jaxtrain.config.tree import read_tree
from jaxtrain.config.validate import check_stages
from jaxtrain.core.errors import RunError, UserError
from jaxtrain.core.types import Json
from jaxtrain.models.registry import FAMILIES
from jaxtrain.planner.answer import search_layouts
from jaxtrain.planner.choice import Choice
from jaxtrain.planner.cluster import load_cluster
from jaxtrain.planner.proof import compile_layout, why_no_proof
from jaxtrain.run.reward_model import reward_model_sizes
from jaxtrain.run.sources import abstract_batch, prepare_data
from jaxtrain.run.teacher import with_teacher
from jaxtrain.training.pipeline.costs import plan_stages
from jaxtrain.training.pipeline.plan import Plan

log = logging.getLogger(__name__)


def plan(name: str, overrides: Sequence[str], gpus: int, gpu: str | None, proofs: int) -> Json:
    """The fastest layouts of a built-in language model or, for any other, its own one compiled."""
    tree = read_tree(CONFIGS.locate(name), CONFIGS)
    has_search = _names_a_family(overridden := with_overrides(tree, overrides))
    config = load_config(name, [*overrides, "mesh=auto"] if has_search else overrides)
    cluster = load_cluster(gpu or config.mesh.cluster or "h100")
    cluster.check_size(gpus)
    config, room = config.with_dtype(cluster.gpu.has_bfloat16), int(cluster.gpu.usable_bytes)
    config = with_teacher(config)
    where = {"gpus": gpus, "gpu": cluster.gpu.name, "usable_bytes": room}
    if has_search:
        config = _with_patches(config)
        given = auto.keys_in(tree) | auto.keys_in(overridden)
        return (
            search_layouts(config, cluster, gpus, proofs, given, reward_model_sizes(config)) | where
        )
    if reason := why_no_proof(config, cluster) if proofs else "leave out --prove 0":
        raise UserError(f"model.family={config.model.family} can only be compiled; {reason}")
    batch, layout = None, str(Choice.of(config, gpus))
    if config.data.source or (config.data.train and not config.data.has_seq_len):
        config, corpus = prepare_data(config)
        batch = abstract_batch(config, corpus, config.train.sequences)
    log.info("Compiling %s", layout)
    try:
        proof = compile_layout(config, cluster, gpus, batch)
    except jax.errors.JaxRuntimeError as error:
        raise RunError(f"the compiler failed: {str(error).splitlines()[0]:.300}") from error
    found = {"overrides": [], "layout": layout} | proof.figures()
    verdict = "plans" if proof.peak + proof.bias <= room else "refuted"
    return {"plans": [], "refuted": []} | {verdict: [found]} | where


def _with_patches(config: Config) -> Config:
    """The config with its room for pictures. Data is read only if that follows from it."""
    data, is_plain = config.data, config.train.objective == "lm"
    if not (config.decoder.vision and data.patches is None and data.train) or is_plain:
        return config
    try:
        return prepare_data(config)[0]
    except UserError as error:
        raise UserError(f"{error}. To plan with no data, set data.patches") from error


def _names_a_family(tree: Json) -> bool:
    """Whether a config that is yet to be validated has a built-in language model."""
    model = tree["model"] if isinstance(tree.get("model"), dict) else {}
    names = [family.model_fields["family"].default for family in FAMILIES]
    return "factory" not in model and model.get("family", names[0]) in names


def pipeline_plan(config: Config) -> Plan:
    """The pipeline stages and the schedule that a run of this config would have."""
    if config.mesh.auto:
        raise UserError("mesh=auto depends on the devices; give a layout that jaxtrain plan finds")
    if (ranks := config.mesh.pipeline) == -1:
        raise UserError("mesh.pipeline=-1 depends on the devices; set it to the number of ranks")
    vocab_size = config.decoder.vocab_size
    check_stages(config, ranks, config.train.sequences)
    if config.data.source:  # It is not imported.
        if not (vocab_size and config.data.has_seq_len):
            raise UserError("schedule reads no data.source; set model.vocab_size and data.seq_len")
    elif vocab_size is None:  # The head's cost depends on it.
        config, _ = prepare_data(config)
    else:
        config = _with_patches(config)
    abstract, data = unsharded_state(config), config.data
    return plan_stages(abstract, config.pipeline, ranks, config.train, data.seq_len, data.patches)
