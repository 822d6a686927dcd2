"""The passes beside the one that is differentiated: a teacher's, a pre-pass, and `Step.score`."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain.core.batch import PADDING
from jaxtrain.core.errors import UserError
from jaxtrain.training.objectives import PREPASS, REFERENCE, TEACHER
from jaxtrain.training.objectives.lm import LanguageModelling
from jaxtrain.training.spmd import accumulate, filling_order
from tests.support import tiny

WIDER = ("model.family=gemma2", "model.dim=48", "model.layers=3", "model.logit_cap=3")
WIDER += ("model.vocab_size=41", "model.window=5")


class Drift(jaxtrain.TokenObjective):
    """How much better than the reference the model predicts the tokens of the next row."""

    frozen_models = (REFERENCE,)

    def prepare(self, batch):
        return batch._replace(targets=jnp.roll(batch.targets, 1, axis=0))

    def score(self, predictions, batch):
        return predictions.token_losses(batch.targets)

    def sums(self, predictions, batch):
        gains = batch.extras[REFERENCE] - self.score(predictions, batch)
        return {"loss": jnp.sum(gains * batch.weights)}


class Imitation(jaxtrain.TokenObjective):
    frozen_models, prepass, skips_padding = (TEACHER,), Drift(), True
    score = Drift.score

    def sums(self, predictions, batch):
        gaps = self.score(predictions, batch) - self.score(batch.extras[TEACHER], batch)
        return {
            "loss": jnp.sum(
                (gaps - 5 * batch.extras[PREPASS]["loss"][:, None]) ** 2 * batch.weights
            )
        }


def build(*settings, devices=1, teacher=WIDER):
    config = tiny.config(*settings).with_teacher(tiny.config(*teacher))
    mesh = config.build_mesh(jax.devices()[:devices])
    return jaxtrain.build_step(config, mesh, objective=Imitation())


@cache
def by_hand():
    """A state, a batch whose second of two microbatches is padding, and what they should give."""
    step, random = build(), np.random.default_rng(0)
    shapes = step.shapes._replace(optimizer=())
    state = jax.tree.map(lambda x: random.normal(0, 0.2, x.shape).astype(x.dtype), shapes)
    batch, is_empty = tiny.batch(), np.isin(np.arange(8), filling_order(8, 2)[3:])[:, None]
    segments, weights = np.where(is_empty, PADDING, batch.segments), batch.weights * ~is_empty
    batch = batch._replace(segments=segments, weights=weights)

    def losses(abstract, weights, targets):
        logprobs = jax.nn.log_softmax(abstract.model(weights)(batch))
        return -jnp.take_along_axis(logprobs, targets[..., None], axis=2)[..., 0]

    def loss(params, state):
        others, own = (
            np.roll(batch.targets, 1, axis=0),
            losses(step.abstract, params, batch.targets),
        )
        before, now = (losses(step.abstract, w, others) for w in (state.reference, state.params))
        drift = jnp.average(before - now, weights=weights)
        gaps = own - losses(step.abstract.teacher, state.teacher, batch.targets)
        return jnp.average((gaps - 5 * drift) ** 2, weights=weights), own

    return state, batch, *jax.jit(jax.value_and_grad(loss, has_aux=True))(state.params, state)


LAYOUTS = {
    "one program": (("mesh.tensor=2",), 4),
    "stages": (("mesh.pipeline=2", "mesh.data=2"), 4),
    "from the host": (("memory.stream=host",), 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep("from the host")
@pytest.mark.slow
def test_an_engine_gives_the_teacher_the_prepass_and_the_scores_of_the_whole_batch(layout):
    state, batch, (loss, scores), expected = by_hand()
    step = build("train.microbatches=2", *LAYOUTS[layout][0], devices=LAYOUTS[layout][1])
    state = tiny.placed(state, step.shapes._replace(optimizer=()))
    is_real, batch = batch.segments != PADDING, jax.device_put(batch, step.batch_sharding)
    terms, grads = step.gradients(state, batch)
    np.testing.assert_allclose(terms["loss"], loss, rtol=1e-5)
    assert max(tiny.relative_errors(grads, expected).values()) < 1e-5
    found = step.score(state, batch)
    assert found.sharding.is_equivalent_to(step.batch_sharding, 2)
    np.testing.assert_allclose(np.asarray(found)[is_real], np.asarray(scores)[is_real], atol=1e-5)


EXPERTS = ("model.experts=4", "model.expert_dim=16")
TEACHERS = {
    "delta net, experts and mtp": ("model.family=qwen3_5_moe", *EXPERTS, "model.mtp_layers=1"),
    "shared keys": (
        *("model.family=gemma4", "model.layers=4", "model.window=3", "model.full_layers=[1, 3]"),
        *("model.shared_kv_layers=2", "model.layer_embedding_dim=8", "model.norm_eps=0.1"),
    ),
    "learned positions, packed": (
        *("model.family=gpt2", "model.kv_heads=null", "lora.rank=2", "precision.frozen=int8"),
    ),
}


@pytest.mark.parametrize("name", TEACHERS)
@pytest.mark.sweep(*TEACHERS)
@pytest.mark.slow
def test_a_teacher_of_another_kind_goes_through_the_students_stages(name):
    layout = ("mesh.pipeline=2", "mesh.expert=2", "train.microbatches=2")
    step = build(*layout, devices=4, teacher=TEACHERS[name])
    state, batch = step.init(), tiny.batch()
    sums, _ = step.evaluate(state, jax.device_put(batch, step.batch_sharding))

    @jax.jit
    def expected(state):
        own, taught = (
            optax.softmax_cross_entropy_with_integer_labels(model(batch), batch.targets)
            for model in (
                step.abstract.model(state.weights),
                step.abstract.teacher.model(state.teacher),
            )
        )
        return jnp.sum((own - taught) ** 2 * batch.weights)

    np.testing.assert_allclose(sums["loss"], expected(jax.device_get(state)), rtol=1e-4)


def test_only_the_microbatches_that_have_a_needed_example_are_run():
    def count(turns, part):
        return turns + 1, part.sum()

    run = jax.jit(lambda needed: accumulate(count, 0, jnp.arange(8), 4, needed))
    for rows, expected in {(): (0, 0), (6,): (1, 2 + 6), (1, 3, 7): (2, 1 + 5 + 3 + 7)}.items():
        assert jax.device_get(run(np.isin(np.arange(8), rows))) == expected


def test_the_flops_count_the_teacher_and_the_prepass():
    step, batch = build(), tiny.batch()
    models = step.abstract.model(), step.abstract.teacher.model()
    found, own, taught = jax.jit(
        lambda: (step.engine.loss.work(batch), *(model.work(batch) for model in models))
    )()
    expected = 3 * own["forward"] + own["backward"] + taught["forward"]
    np.testing.assert_allclose(found["flops"], expected, rtol=1e-6)


def test_a_teacher_is_sharded_as_the_student_is_and_its_matrices_have_the_compute_dtype():
    shapes = build("train.dtype=bfloat16", "mesh.tensor=2", devices=4, teacher=()).shapes
    for name, like in shapes.teacher.items():
        assert like.sharding == shapes.params[name].sharding
        assert like.dtype == (jnp.bfloat16 if like.ndim > 1 else jnp.float32)
    assert shapes.teacher.keys() == shapes.params.keys()


def test_a_teacher_that_the_layout_does_not_fit_is_named():
    with pytest.raises(UserError, match=r"the teacher: .*model.heads=3"):
        build(
            "mesh.tensor=2",
            devices=2,
            teacher=("model.heads=3", "model.kv_heads=3", "model.dim=24"),
        )
    with pytest.raises(UserError, match=r"the teacher: .*model.layers=1"):
        build("mesh.pipeline=2", "train.microbatches=2", devices=2, teacher=("model.layers=1",))


class Spread(jaxtrain.TokenObjective):
    """The tokens' losses, weighted by their distance from the batch's mean."""

    prepass = LanguageModelling()

    def sums(self, predictions, batch):
        losses = predictions.token_losses(batch.targets)
        weights = (losses - batch.extras[PREPASS]["loss"][:, None]) * batch.weights
        return {"loss": jnp.sum(jax.lax.stop_gradient(weights) * losses)}


@pytest.mark.parametrize("setting", ["train.scan=false", "optimizer.name=zo_sgd"])
@pytest.mark.sweep("train.scan=false", "optimizer.name=zo_sgd")
@pytest.mark.slow
def test_a_check_takes_the_prepass_on_its_own_side_too(setting, tmp_path):
    config = tiny.config(
        *tiny.run_settings(tmp_path), setting, "train.microbatches=2", "mesh.tensor=2"
    )
    report = jaxtrain.check(config, objective=Spread())
    assert report.passed, str(report)


def test_a_users_fields_may_have_the_names_of_a_teacher_and_of_routes():
    def loss(model, batch):
        return batch.extras["teacher"] + batch.extras["routes"]

    config, own = tiny.config(), np.ones((8, 16), np.float32)
    step = jaxtrain.build_step(config, config.build_mesh(jax.devices()[:1]), objective=loss)
    batch = tiny.batch()._replace(extras={"teacher": own, "routes": 2 * own})
    state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), step.shapes)
    sums, counts = step.evaluate(state, batch)
    assert sums["loss"] / counts["loss"] == 3
