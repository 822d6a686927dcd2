"""`jaxtrain eval`."""

import math
from typing import Any

import jax

from jaxtrain.build import build_step
from jaxtrain.config.schema import amend
from jaxtrain.data.corpus import prepare_eval
from jaxtrain.data.loader import load_batches
from jaxtrain.data.order import in_order
from jaxtrain.errors import UserError
from jaxtrain.fitting import check_tokenizer, fit_vocabulary
from jaxtrain.parallel import hosts
from jaxtrain.parallel.rules import shards
from jaxtrain.saved import SavedModel
from jaxtrain.train.hooks import evaluate

KEYS = (
    *("data.*", "mesh.*", "eval.max_rows", "dpo.beta", "train.objective", "train.batch_size"),
    *("train.microbatches", "train.dtype", "train.attention", "train.scan"),
)


def evaluate_model(saved: SavedModel) -> dict[str, Any]:
    """The objective's terms on `data.eval` or, without that, on the split that was held out."""
    config, mesh = saved.config, saved.mesh()
    if not saved.run:
        check_tokenizer(config)
    if config.train.objective == "dpo" and not (
        saved.run and saved.run.read_record()["config"]["dpo"]
    ):
        raise UserError("train.objective=dpo needs a run of dpo, which holds the reference model")
    corpus = hosts.together(lambda: prepare_eval(config.data, config.train.objective))
    fit_vocabulary(config, corpus)
    rows = corpus.eval
    assert rows is not None
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        size = config.train.batch_size
        size += -size % (shards("batch") * config.train.microbatches)
    step = build_step(amend(config, "train", batch_size=size), mesh)
    count = min(len(rows), config.eval.max_rows or len(rows))
    batches = load_batches(in_order(rows, count), range(count), size, step.batch_sharding)
    results = evaluate(step, hosts.together(lambda: saved.state(step.shapes)), batches)
    if step.unit == "tokens":
        perplexity = math.exp(min(results["loss"], 700))
        results = {"loss": results["loss"], "perplexity": perplexity, **results}
    return results
