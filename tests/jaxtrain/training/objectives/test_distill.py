from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.core.errors import UserError
from jaxtrain.models.predictions import Logits
from jaxtrain.training.objectives import TEACHER
from jaxtrain.training.objectives.distill import SAMPLED, Distillation
from tests.support import tiny

DISTILL = ("train.objective=distill", "distill.teacher=unused")
STUDENT = ("distill={teacher: unused, on_policy: 0.5, beta: 0.25, temperature: 2}", DISTILL[0])
STUDENT += ("distill.cross_entropy=0.3",)
STUDENT += ("lora={rank: 3, targets: [blocks, output], tokens: [36]}",)
WIDER = ("model.family=gemma2", "model.dim=48", "model.layers=2", "model.logit_cap=3")
WIDER += ("model.vocab_size=150", "model.window=5")


def build(*settings, devices=1):
    config = tiny.config(*STUDENT, *settings).with_teacher(tiny.config(*WIDER))
    return jaxtrain.build_step(config, config.build_mesh(jax.devices()[:devices]))


@cache
def by_hand():
    """A state and a batch, the two models' whole logits, and the terms and gradients of those."""
    step, random = build(), np.random.default_rng(0)
    shapes = step.shapes._replace(optimizer=())
    state = jax.tree.map(lambda x: random.normal(0, 0.3, x.shape).astype(x.dtype), shapes)
    batch = tiny.batch()._replace(extras={SAMPLED: random.random((8, 16)) < 0.5})
    weights, given = batch.weights, batch.weights * ~batch.extras[SAMPLED]

    def loss(params, state):
        own = step.abstract.model(state.frozen | params)(batch)
        taught = step.abstract.teacher.model(state.teacher)(batch)
        q, p = jax.nn.softmax(own / 2), jax.nn.softmax(taught[..., :37] / 2)
        m = 0.25 * p + 0.75 * q
        apart = (0.25 * p * jnp.log(p / m) + 0.75 * q * jnp.log(q / m)).sum(axis=2)
        losses = -(jax.nn.log_softmax(own) * jax.nn.one_hot(batch.targets, 37)).sum(axis=2)
        terms = {
            "loss": jnp.sum(apart * weights + 0.3 * losses * given) / weights.sum(),
            "divergence": jnp.average(apart, weights=weights),
            "cross_entropy": jnp.average(losses, weights=given),
        }
        return terms["loss"], (terms, own, taught)

    grads, (terms, *logits) = jax.jit(jax.grad(loss, has_aux=True))(state.params, state)
    return state, batch, logits, terms, grads


LAYOUTS = {
    "fsdp and tensor": (("mesh.fsdp=2", "mesh.tensor=2"), 4),
    "context": (("mesh.context=2", "train.remat=streamed", "train.chunk_tokens=3"), 4),
    "reference": (("mesh.tensor=2", "train.cross_entropy=reference", "train.scan=true"), 2),
    "stages": (("mesh.pipeline=2", "mesh.tensor=2", "pipeline.schedule=zero_bubble"), 4),
    "from the host": (("memory.stream=host",), 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep(*LAYOUTS)
@pytest.mark.slow
def test_a_step_has_the_terms_and_gradients_of_the_whole_logits(layout):
    """The teacher is wider, has a soft cap and has more ids. The student's head has adapters."""
    state, batch, _, expected, expected_grads = by_hand()
    step = build("train.microbatches=2", *LAYOUTS[layout][0], devices=LAYOUTS[layout][1])
    state = tiny.placed(state, step.shapes._replace(optimizer=()))
    terms, grads = step.gradients(state, jax.device_put(batch, step.batch_sharding))
    for name, value in expected.items():
        np.testing.assert_allclose(terms[name], value, rtol=1e-5, err_msg=name)
    errors = tiny.relative_errors(grads, expected_grads)
    assert max(errors.values()) < 1e-5, errors


@pytest.mark.parametrize("optimizer", ["zo_sgd"])
@pytest.mark.sweep("zo_sgd")
@pytest.mark.slow
def test_a_zeroth_order_step_has_the_slope_along_its_direction(optimizer):
    """Its estimate is `(gradient · z) z`, and `z · z` is near the number of weights."""
    state, batch, _, _, expected = by_hand()
    step = build(f"optimizer={{name: {optimizer}, lr: 0.01}}")
    state = tiny.placed(state._replace(step=np.int32(0)), step.shapes._replace(optimizer=()))
    _, grads = step.gradients(state, jax.device_put(batch, step.batch_sharding))
    found, exact = (np.concatenate(jax.tree.leaves(x), axis=None) for x in (grads, expected))
    assert found @ found / (found @ exact) == pytest.approx(len(found), rel=0.1)


@pytest.mark.slow
def test_a_model_that_gives_its_own_logits_can_be_a_student_of_no_smaller_teacher():
    _, batch, logits, expected, _ = by_hand()
    objective = Distillation(tiny.config(*STUDENT).distill)

    @jax.jit
    def terms(own, taught):
        extras = {**batch.extras, TEACHER: Logits(taught)}
        sums = objective.sums(Logits(own), batch._replace(extras=extras))
        counts = objective.denominators(batch)
        return {name: total / counts.get(name, counts["loss"]) for name, total in sums.items()}

    assert max(tiny.relative_errors(terms(*logits), expected).values()) < 1e-5
    with pytest.raises(UserError, match=r"for 150 ids, and distill\.teacher for only 37"):
        terms(*logits[::-1])


@pytest.mark.parametrize(("on_policy", "beta"), [(0, 0), (0.1, 0.5), (1, 1)])
def test_the_divergence_by_default_suits_the_data(on_policy, beta):
    config = tiny.config(*DISTILL, f"distill.on_policy={on_policy}")
    assert (config.distill.beta, config.data.pack) == (beta, on_policy in (0, 1))
    assert jaxtrain.Config.model_validate(config.model_dump()).distill == config.distill


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("distill.max_tokens=8", "is for the student's samples"),
        ("distill.sampling_temperature=0.5", "is for the student's samples"),
        ("distill.on_policy=1 distill.cross_entropy=0.5", "trains on none"),
        ("distill.on_policy=0.5 data.pack=true", "does not work with data.pack"),
        ("distill.on_policy=0.5 data.stream=true", "does not work with data.stream"),
        ("distill.on_policy=1 memory.stream=host", "does not work with memory.stream"),
        ("distill.on_policy=0.5 islands.count=2", "does not work with islands"),
        ("train.cross_entropy=mosaic", "has no mosaic back end"),
    ],
)
def test_what_would_do_nothing_or_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        tiny.config(*DISTILL, *settings.split())
