import re
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from kernels_pallas.divergence import Blend, Head, divergence, of_logits, portable

TOKENS, ROWS, WORDS = 50, 64, 37


@dataclass(frozen=True)
class Case:
    """Chunks of 16 do not divide the tokens, and of 4 shards the last is all padding."""

    blend: Blend
    shards: int = 1
    caps: tuple = (None, None)
    spread: float = 3.0
    dtype: str = "float32"

    def operands(self):
        """Under half of the tokens have a weight, so two chunks of four are skipped."""
        rng, heads = np.random.default_rng(0), []
        for dim, cap in zip((8, 12), self.caps, strict=True):
            hidden = rng.standard_normal((TOKENS, dim)).astype(self.dtype)
            table = rng.normal(0, self.spread / dim**0.5, (ROWS, dim)).astype(self.dtype)
            table[WORDS:] *= 10
            heads.append(Head(hidden, np.float32(table), cap))
        weights = rng.random((2, TOKENS), np.float32) * (rng.random((2, TOKENS)) < 0.3)
        return *heads, rng.integers(WORDS, size=TOKENS, dtype=np.int32), *weights

    def loss(self, backend):
        loss = partial(divergence, blend=self.blend, vocab_size=WORDS, backend=backend)
        if self.shards == 1:
            return loss
        return jax.shard_map(
            partial(loss, vocab_axis="v"),
            mesh=Mesh(jax.devices()[: self.shards], ("v",)),
            in_specs=(*(Head(P(), P("v"), cap) for cap in self.caps), P(), P(), P()),
            out_specs=P(),
            check_vma=False,
        )

    def results(self, backend):
        """The sums, and the gradients of the two heads."""

        def run(student, teacher, *rest):
            sums, pull = jax.vjp(lambda *heads: self.loss(backend)(*heads, *rest), student, teacher)
            halves = pull(sums._make(np.float32([0.5, 1, 1])))
            return sums, *jax.tree.map(lambda x: 2 * x, halves)

        return jax.device_get(jax.jit(run)(*self.operands()))

    def float64(self):
        """The paper's formula. Its gradient is by the complex step, so nothing is derived."""
        student, teacher, targets, weights, target_weights = self.operands()
        beta, temperature = self.blend.beta, self.blend.temperature
        own, taught = (
            np.float64(x.hidden) @ np.float64(x.table[:WORDS]).T for x in (student, teacher)
        )

        def softmax(logits, cap, temperature):
            logits = (cap * np.tanh(logits / cap) if cap else logits) / temperature
            values = np.exp(logits - logits.real.max(axis=1, keepdims=True))
            return values / values.sum(axis=1, keepdims=True)

        def kl(a, b):
            return (a * (np.log(a) - np.log(b))).sum(axis=1)

        def terms(own):
            q, p = (
                softmax(own, self.caps[0], temperature),
                softmax(taught, self.caps[1], temperature),
            )
            m = beta * p + (1 - beta) * q
            apart = {0: kl(p, q), 1: kl(q, p)}.get(beta, beta * kl(p, m) + (1 - beta) * kl(q, m))
            losses = -np.log(softmax(own, self.caps[0], 1)[np.arange(TOKENS), targets])
            apart, losses = weights * apart, target_weights * losses
            return apart + self.blend.cross_entropy * losses, apart, losses

        dlogits = np.transpose(
            [terms(own + 1e-20j * step)[0].imag / 1e-20 for step in np.eye(WORDS)]
        )
        dtable = np.pad(dlogits.T @ np.float64(student.hidden), ((0, ROWS - WORDS), (0, 0)))
        return np.sum(terms(own), axis=1), dlogits @ student.table[:WORDS], dtable


CASES = {
    "forward": Case(Blend()),
    "reverse, split, large logits": Case(Blend(1.0), shards=4, spread=30.0),
    "mixed, split, capped": Case(Blend(0.25, 2.0, 0.3), shards=4, caps=(4.0, 6.0)),
    "mixed, bfloat16": Case(Blend(0.5, 1.0, 1.0), dtype="bfloat16"),
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(portable, "chunk_tokens", lambda rows: 16)


def assert_close(found, expected, tolerance=1e-5):
    assert np.linalg.norm(np.float64(found) - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["portable", "reference"])
def test_sums_and_gradients_match_float64(backend, name, small_chunks):
    case = CASES[name]
    (sums, student, teacher), (expected, *gradients) = case.results(backend), case.float64()
    np.testing.assert_allclose(sums, expected, rtol=1e-5)
    for found, wanted in zip(jax.tree.leaves(student), gradients, strict=True):
        assert_close(found, wanted, 1e-5 if case.dtype == "float32" else 2**-8)
    assert not (student.table[WORDS:].any() or teacher.hidden.any() or teacher.table.any())


def test_the_sums_are_the_same_with_no_gradient_taken_and_0_with_no_weights(small_chunks):
    case = CASES["mixed, split, capped"]
    loss, (*heads, targets, weights, target_weights) = jax.jit(case.loss("auto")), case.operands()
    np.testing.assert_allclose(loss(*case.operands()), case.float64()[0], rtol=1e-5)
    assert loss(*heads, targets, 0 * weights, 0 * weights) == (0, 0, 0)
    assert np.isnan(loss(*heads, targets + WORDS, weights, target_weights).loss)
    assert np.isfinite(loss(*heads, targets + WORDS, weights, 0 * weights)).all()


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.2263), (0.25, 0.0446), (1, 0.3112)])
def test_beta_weighs_the_teacher(beta, expected):
    student, teacher = np.log(np.float32([[[0.6, 0.4]], [[0.9, 0.1]]]))
    found = jax.jit(of_logits, static_argnums=2)(student, teacher, Blend(beta))
    assert found[0] == pytest.approx(expected, abs=5e-5)


@pytest.mark.torch
@pytest.mark.parametrize("beta", [0.0, 0.25, 1.0])
def test_loss_and_gradients_match_trl(beta, small_chunks):
    torch = pytest.importorskip("torch")
    trainer = pytest.importorskip("trl.experimental.gkd").GKDTrainer
    case = Case(Blend(beta, temperature=2.0))
    student, teacher, targets, weights, _ = case.operands()
    mask = np.float32(weights > 0)

    def mean(student):
        return case.loss("portable")(student, teacher, targets, mask, mask).loss / mask.sum()

    loss, gradients = jax.jit(jax.value_and_grad(mean))(student)
    hidden, table = (torch.tensor(x, requires_grad=True) for x in jax.tree.leaves(student))
    logits = hidden @ table[:WORDS].T, torch.tensor(teacher.hidden @ teacher.table[:WORDS].T)
    labels = torch.tensor(np.where(mask, targets, -100))
    expected = trainer.generalized_jsd_loss(*logits, labels, beta=beta, temperature=2.0)
    expected.backward()
    assert_close(loss, expected.item())
    assert_close(gradients.hidden, hidden.grad.numpy())
    assert_close(gradients.table, table.grad.numpy())


def test_all_logits_are_never_held_and_no_matmul_is_spare():
    n = 2**15
    student, teacher = (Head(*[jax.ShapeDtypeStruct((n, dim), "float32")] * 2) for dim in (8, 16))
    by_token = [jax.ShapeDtypeStruct((n,), dtype) for dtype in ("int32", "float32", "float32")]
    step = jax.value_and_grad(lambda *operands: divergence(*operands, Blend(0.5, 2.0, 0.1)).loss)
    lowered = jax.jit(step).lower(student, teacher, *by_token)
    assert len(re.findall(r"stablehlo\.dot_general", lowered.as_text())) == 4
    assert lowered.compile().memory_analysis().temp_size_in_bytes < n * n * 4 / 12


def test_a_wrong_call_is_refused():
    student, teacher, targets, weights, _ = CASES["forward"].operands()
    call = partial(divergence, student, targets=targets, target_weights=weights, blend=Blend())
    with pytest.raises(ValueError, match="equal rows; found 64 and 37"):
        call(replace(teacher, table=teacher.table[:WORDS]), weights=weights)
    with pytest.raises(ValueError, match=r"found \(49, 12\), \(64, 12\) and \(50,\)"):
        call(replace(teacher, hidden=teacher.hidden[1:]), weights=weights)
    with pytest.raises(ValueError, match=r"expected weights \(50,\)"):
        call(teacher, weights=weights[1:])
    with pytest.raises(ValueError, match="'auto', 'portable', 'reference'"):
        call(teacher, weights=weights, backend="mosaic")
    with pytest.raises(ValueError, match="a beta from 0 to 1"):
        Blend(beta=1.5)
