"""Models and objectives that plug into the public seams, against plain Flax and Optax."""

import copy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.core.batch import Examples, as_text
from jaxtrain.models.generation.uncached import UncachedEngine
from jaxtrain.models.layers.weights import named_weights
from recipes import time_series
from recipes.label_smoothing import LabelSmoothing
from tests.support import generation, own, pictured, tiny

TWO_STAGES = ("mesh.pipeline=2", "train.microbatches=2")


def moved_adapters(step):
    """The first state, but with second factors that are not 0, so that the first get gradients."""
    state = jax.tree.map(np.array, step.init())
    for name, weight in state.params.items():
        if name.endswith("adapter.b"):
            weight += np.sin(np.arange(weight.size)).reshape(weight.shape) / 10
    return state


def gradients(step, state, batch):
    placed = tiny.placed(state, step.shapes), jax.device_put(batch, step.batch_sharding)
    return jax.device_get(step.gradients(*placed))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [("train.microbatches=2",), TWO_STAGES], ids=" ".join)
def test_label_smoothing_takes_its_field_from_the_whole_batch(layout):
    name = "train.objective=recipes.label_smoothing:LabelSmoothing"
    step, batch = tiny.step(name, *layout, devices=len(layout)), tiny.batch()
    state, plain = jax.tree.map(np.array, step.init()), tiny.step()
    counts = np.bincount(batch.targets[batch.weights > 0], minlength=37)
    share = 0.1 * counts[batch.targets, None] / counts.max()

    def mean(params):
        logits, labels = (
            plain.model(state._replace(params=params))(batch),
            np.eye(37)[batch.targets],
        )
        both = {"loss": optax.smooth_labels(labels, share), "cross_entropy": labels}
        losses = jax.tree.map(partial(optax.softmax_cross_entropy, logits), both)
        terms = jax.tree.map(partial(jnp.average, weights=batch.weights), losses)
        return terms["loss"], terms

    grads, terms = jax.jit(jax.grad(mean, has_aux=True))(state.params)
    own.assert_same_gradients(gradients(step, state, batch), (terms, grads))


@pytest.mark.slow
def test_a_model_of_time_series_has_loras_gradients_in_a_pipeline():
    parts = {"model": time_series.Forecaster, "objective": time_series.loss}
    settings = ("train.batch_size=16", "pipeline.schedule=zero_bubble")
    step = own.step(*settings, devices=2, config=time_series.CONFIG, **parts)
    state, batch = moved_adapters(step), own.batch(time_series.waves(16))
    assert {"blocks.1.attention.out.adapter.a", "blocks.0.up.adapter.b"} < state.params.keys()
    assert "blocks.0.up.kernel" in state.frozen and len(step.plan.layers) == 2

    def mean(params):
        """Of plain Flax layers, whose kernels have the adapters' products added."""
        model, weights = time_series.Forecaster(nnx.Rngs(0)), state.frozen | params
        for name, variable in named_weights(model).items():
            value, adapter = weights[name], name.removesuffix("kernel") + "adapter"
            if f"{adapter}.a" in weights:
                value += 2 * (weights[f"{adapter}.a"] @ weights[f"{adapter}.b"]).reshape(
                    value.shape
                )
            variable.set_value(value)
        hidden = model.embed(batch.data, None)
        for block in model.blocks:
            hidden = block(hidden)
        return jnp.mean((model.head(hidden, None) - batch.data["future"])[:13] ** 2)

    value, grads = jax.jit(jax.value_and_grad(mean))(state.params)
    own.assert_same_gradients(gradients(step, state, batch), ({"loss": value}, grads))


class Bigrams(nnx.Module):
    """A language model that is a plain module. Its logits follow from a token and its position."""

    def __init__(self, rngs):
        self.tokens, self.positions = nnx.Embed(37, 8, rngs=rngs), nnx.Embed(16, 8, rngs=rngs)
        self.blocks = nnx.List([nnx.Linear(8, 8, rngs=rngs) for _ in range(2)])
        self.output = nnx.Linear(8, 37, rngs=rngs)

    def __call__(self, batch):
        x = self.tokens(batch.tokens) + self.positions(batch.positions)
        return self.output(jaxtrain.run_blocks(self.blocks, 4 * x))


def language_model(*settings, devices=1):
    return own.step("train.batch_size=8", *settings, devices=devices, model=Bigrams, objective=None)


def test_a_users_language_model_has_the_cross_entropy_and_the_z_loss():
    step, batch = language_model("train.z_loss=0.1"), tiny.batch()
    state = step.init()

    def total(params):
        logits = step.model(state._replace(params=params))(batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        terms = {"loss": losses, "z_loss": 0.1 * jax.nn.logsumexp(logits, axis=2) ** 2}
        terms = jax.tree.map(partial(jnp.average, weights=batch.weights), terms)
        return sum(terms.values()), terms

    grads, terms = jax.jit(jax.grad(total, has_aux=True))(state.params)
    own.assert_same_gradients(gradients(step, state, batch), (terms, grads))


@pytest.mark.slow
def test_a_users_language_model_has_dpo_against_its_first_weights_in_a_pipeline():
    settings, batch = ("train.objective=dpo", "dpo.beta=0.5", "lora.rank=2"), tiny.batch()
    step, plain = language_model(*settings, *TWO_STAGES, devices=2), language_model(*settings)
    state = moved_adapters(step)
    pairs = (batch.segments[..., None] // 2 == np.arange(8)) * batch.weights[..., None]

    def log_probs(params):
        logits = plain.model(state._replace(params=params))(batch)
        return -optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)

    def mean(params):
        gains = (log_probs(params) - log_probs(state.reference)) * (1 - 2 * (batch.segments % 2))
        margins = 0.5 * jnp.einsum("bt,btp->bp", gains, pairs)
        return -jnp.mean(jax.nn.log_sigmoid(margins), where=pairs.any(axis=1))

    value, grads = jax.jit(jax.value_and_grad(mean))(state.params)
    terms, found = gradients(step, state, batch)
    own.assert_same_gradients(({"loss": terms["loss"]}, found), ({"loss": value}, grads))


def test_a_users_language_model_generates_what_its_logits_say_past_its_length():
    step, prompts = language_model(), [[3, 1, 4], [*range(14)]]
    model = step.model(step.init())
    engine = UncachedEngine(model, step.batch_sharding.mesh, seq_len=16)
    replies = generation.finished(engine, generation.requests(prompts, max_tokens=5))
    every = tiny.whole_rows(rows=37)._replace(tokens=np.arange(37)[:, None].repeat(16, axis=1))
    best = np.asarray(jax.jit(lambda: model(every).argmax(axis=2))())
    for text, reply in zip(prompts, replies, strict=True):
        for token in reply.ids:
            assert token == best[text[-1], min(len(text), 16) - 1]
            text = [*text, token]
        assert len(reply.ids) == 5


@pytest.mark.slow
def test_a_decoders_joint_loss_with_noise_does_not_depend_on_the_microbatches():
    def embed(model, batch, keys):
        return model(batch)[:, 0] + jax.vmap(lambda key: jax.random.normal(key, (37,)))(keys)

    joint = jaxtrain.Joint(embed, lambda model, x, is_real: (x - x.mean(axis=0)) ** 2)
    settings = ("model.layers=1", "model.dropout=0.1")
    steps = (tiny.step(*settings, f"train.microbatches={n}", objective=joint) for n in (2, 1))
    own.assert_same_gradients(*(own.gradients(step, tiny.batch()) for step in steps))


def test_a_sources_tokens_become_a_text_batch_that_keeps_its_other_fields():
    tokens, segments = np.arange(8).reshape(2, 4), np.array([[0, 0, 1, 1]] * 2)
    data = {"tokens": tokens, "targets": tokens + 1, "segments": segments, "smoothing": tokens / 8}
    batch = jax.jit(LabelSmoothing().prepare)(Examples(data, np.array([5, -1])))
    assert batch.positions[0].tolist() == [0, 1, 0, 1] and batch.segments[1].tolist() == [-1] * 4
    assert batch.weights.tolist() == [[1] * 4, [0] * 4]
    np.testing.assert_array_equal(batch.extras["smoothing"], tokens / 8)
    with pytest.raises(jaxtrain.UserError, match="all but weights must be integers"):
        as_text(Examples(data | {"targets": tokens / 2}, np.arange(2)))


def test_a_sources_negative_target_is_ignored_and_not_counted_from_the_vocabularys_end():
    data = {"tokens": np.array([[1, 2]]), "targets": np.array([[-100, 3]])}
    batch = as_text(Examples(data, np.arange(1)))
    assert (batch.targets.tolist(), batch.weights.tolist()) == ([[0, 3]], [[0, 1]])


def objective(**parts):
    parts = {"sums": lambda self, predictions, batch: {"loss": predictions.logits().sum()}} | parts
    return type("Mine", (jaxtrain.TokenObjective,), parts)()


class Hiding(time_series.Forecaster):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.head = self.output


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"objective": objective(minimised=("loss", "kl"))}, "with kl and loss among them"),
        ({"objective": objective(frozen_models=("teacher",))}, "use .* or .'reference',."),
        ({"objective": objective(sums=lambda *_: {"loss": jnp.ones(2)})}, "a dict of scalars"),
        ({"objective": objective(sums=lambda *_: {"loss": 0.0, "lr": 0.0})}, "metric 'lr'"),
        ({"objective": objective(sums=lambda s, p, b: b.extras["x"])}, r"Mine.sums\(\) failed"),
        (
            {"objective": objective(prepare=lambda s, b: b._replace(extras={"x": jnp.ones(3)}))},
            "must begin with the batch's axis of 8",
        ),
        ({"model": Hiding}, "self.head hides a method"),
        ({"model": time_series.Forecaster}, r"the model failed on .*\n.*time_series\.py, line"),
        ({"model": lambda rngs: nnx.Sequential(Bigrams(rngs), jnp.sum)}, r"logits of \[8, 16, "),
    ],
)
def test_a_mistake_in_a_plug_is_reported_in_the_users_terms(parts, message):
    parts = {"model": Bigrams, "objective": None} | parts
    with pytest.raises(jaxtrain.UserError, match=message):
        own.step("train.batch_size=8", **parts).lower(tiny.batch())


def test_an_objective_may_not_drop_the_pictures():
    settings = pictured.settings()
    dropping = objective(prepare=lambda s, b: b._replace(extras={"x": b.weights}))
    with pytest.raises(jaxtrain.UserError, match="left out the batch's pictures"):
        tiny.step(*settings, objective=dropping).lower(pictured.batch(tiny.config(*settings)))


def traced(step):
    """The gradients' jaxpr, as text."""
    return str(jax.make_jaxpr(step.gradients)(step.shapes, own.batch()))


def test_run_blocks_takes_an_iterator():
    blocks, x = [nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2)], np.ones((1, 2))
    np.testing.assert_array_equal(jaxtrain.run_blocks(reversed(blocks), x), blocks[0](blocks[1](x)))


@pytest.mark.parametrize(
    "wrap",
    [copy.deepcopy, nnx.clone, lambda model: partial(nnx.jit(own.Net.__call__), model)],
    ids=["deepcopy", "clone", "jit"],
)
def test_remat_reaches_the_blocks_of_a_module_that_is_copied_or_transformed(wrap):
    parts = {"objective": lambda model, batch: own.loss(wrap(model), batch)}
    assert "prevent_cse" in traced(own.step("train.remat=full", **parts))
    assert "prevent_cse" not in traced(own.step(**parts))


class Counting(jaxtrain.Model):
    """It has batch statistics, dropout, auxiliary outputs, and a variable that `observe` moves."""

    def __init__(self, rngs, norm=True, name="penalty", reduce=jnp.sum):
        self.first, self.last = nnx.Linear(5, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.blocks = nnx.List([own.Block(rngs, 0.3, norm) for _ in range(2)])
        self.seen = nnx.data(nnx.Variable(jnp.float32(0)) if norm else None)
        self.name, self.reduce = name, reduce

    def embed(self, batch, context):
        return self.first(batch["x"])

    def run_block(self, block, hidden, context, layer):
        aux = {"losses": {self.name: self.reduce(hidden**2)}, "rows": jnp.bfloat16(len(hidden))}
        return block(hidden, 1.0), aux

    def head(self, hidden, context):
        return self.last(hidden)

    def observe(self, aux):
        if self.seen is not None:
            self.seen[...] += sum(each["rows"] for each in aux)
        return {"rows": aux[0]["rows"]}


def counting(*settings, devices=1, **options):
    def loss(model, batch):
        return model(batch) ** 2

    return own.step(*settings, devices=devices, model=partial(Counting, **options), objective=loss)


def test_a_model_keeps_what_observe_changes_and_its_batch_statistics():
    step = counting("train.scan=true", "train.microbatches=2", "train.remat=full")
    state, metrics = step(step.init(), own.batch())
    assert state.buffers["seen"] == 2 * 16 and metrics["rows"] == 16 and metrics["penalty"] > 0
    assert np.all(state.buffers["blocks.1.norm.mean"] != 0)


def test_a_trained_model_with_dropout_and_batch_statistics_can_be_closed_over_by_jit():
    step = counting()
    model = step.model(optax.tree.zeros_like(step.shapes))
    assert jax.eval_shape(lambda data: model(data), own.batch().data).shape == (16, 3)


def test_auxiliary_outputs_are_summed_in_float32_on_islands():
    step = counting("islands={name: int8, count: 2}", devices=2, norm=False)
    _, metrics = step(step.init(), jax.device_put(own.batch(), step.batch_sharding))
    assert metrics["rows"] == 16 and metrics["rows"].dtype == jnp.float32


@pytest.mark.parametrize("options", [{"name": "loss"}, {"name": "lr"}, {"reduce": jnp.ravel}])
def test_an_auxiliary_loss_must_be_a_scalar_with_a_name_of_its_own(options):
    with pytest.raises(jaxtrain.UserError, match="gave the auxiliary outputs"):
        traced(counting(**options))


def test_a_weight_that_a_familys_mapping_forgets_is_an_error_and_an_amax_history_is_not():
    settings = ("precision.matmul=fp8", "precision.scaling=delayed")
    config, weights = tiny.config().model, tiny.step(*settings).shapes.weights
    mapped = {part for tensor in config.hf.tensors(config, weights) for part in tensor.parts}
    assert {name.rpartition(".")[2] for name in weights.keys() - mapped} == {"scale_history"}
    with pytest.raises(KeyError, match=r"needs blocks\.\*\.mlp\.up\.gain"):
        config.hf.tensors(config, weights | {"blocks.0.mlp.up.gain": weights["norm.scale"]})


def test_lora_freezes_a_layer_that_the_user_has_named_adapter():
    class Bottleneck(nnx.Module):
        def __init__(self, rngs):
            self.up, self.adapter = (nnx.Linear(5, 5, rngs=rngs) for _ in range(2))

    step = own.step("lora.targets=up", model=lambda rngs: nnx.Sequential(Bottleneck(rngs)))
    assert {*step.shapes.params} == {"layers.0.up.adapter.a", "layers.0.up.adapter.b"}


def test_lora_adapts_each_layer_of_a_stack_that_is_scanned():
    class Stack(nnx.Module):
        def __init__(self, rngs):
            make = nnx.vmap(lambda key: nnx.Linear(5, 5, rngs=nnx.Rngs(key)))
            self.blocks = make(jax.random.split(rngs.params(), 3))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: (layer(x), None))(x, self.blocks)[0]

    step, x = own.step("lora.rank=2", model=Stack), own.batch().data["x"]
    state, expected = moved_adapters(step), x
    parts = (state.weights[f"blocks.{name}"] for name in ("kernel", "adapter.a", "adapter.b"))
    for kernel, a, b in zip(*parts, strict=True):
        expected = expected @ (kernel + 2 * a @ b)
    np.testing.assert_allclose(step.model(state)(x), expected, atol=1e-5)
