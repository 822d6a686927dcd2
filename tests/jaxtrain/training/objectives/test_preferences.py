"""The preference losses on packed sequences, against their papers' formulas and against TRL."""

from collections import defaultdict
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.models.predictions import Logits
from jaxtrain.training.loss import Counts, named_terms
from jaxtrain.training.objectives import PREPASS, REFERENCE
from jaxtrain.training.objectives.registry import POST_TRAINING
from tests.support import tiny

# Each sequence's segments: the id, and which positions have a target.
SEQUENCES = [
    {0: "0011", 1: "001", 2: "01", 3: "0111"},
    {0: "00110111", 1: "00011"},
    {},
    {0: "011", 1: "0111111"},
]
UNPAIRED = [{0: "0011", 2: "001", 5: "01", 6: "0111"}, {1: "0011011"}, {}, {0: "01", 2: "011"}]
KL = 0.3
CASES = {
    "dpo": "{beta: 0.3}",
    "dpo smoothed": "{beta: 0.3, label_smoothing: 0.2}",
    "dpo robust": "{beta: 0.3, label_smoothing: 0.2, loss_type: robust}",
    "dpo ipo": "{beta: 0.3, loss_type: ipo}",
    "orpo": "{beta: 0.3}",
    "simpo": "{beta: 2.5, gamma: 0.8}",
    "kto": "{beta: 0.3, desirable_weight: 1.5, undesirable_weight: 0.7}",
}


def objective_of(case):
    name = case.split()[0]
    config = tiny.config(f"train.objective={name}", f"{name}={CASES[case]}")
    return POST_TRAINING[name](getattr(config, name))


def inputs(case):
    """A batch, logits for it, the reference's log-probs, and each reply's id and positions."""
    rng, (segments, weights) = np.random.default_rng(0), np.zeros((2, 4, 14))
    segments += PADDING
    replies = []
    for row, sequence in enumerate(UNPAIRED if case == "kto" else SEQUENCES):
        at = 0
        for segment, marks in sequence.items():
            span = row, slice(at, at + len(marks))
            segments[span], weights[span] = segment, [*map(int, marks)]
            replies.append((segment, (row, at + np.flatnonzero(weights[span]))))
            at += len(marks)
    targets = rng.integers(3, size=(4, 14), dtype=np.int32)
    batch = TextBatch(targets, targets, targets, np.int32(segments), np.float32(weights))
    return batch, rng.normal(size=(4, 14, 3)), -rng.uniform(0.2, 2, (4, 14)), replies


def ours(case, batch, logits, reference):
    """The terms, and the loss's gradient."""
    objective = objective_of(case)

    def loss(logits):
        own = objective.prepare(batch)
        passes = {REFERENCE: np.float32(reference), PREPASS: {"loss": np.full(4, KL, np.float32)}}
        sums = objective.sums(Logits(logits), own._replace(extras={**own.extras, **passes}))
        terms = named_terms(sums, [], Counts(objective.denominators(own), 0))
        return terms["loss"], terms

    gradient, terms = jax.jit(jax.grad(loss, has_aux=True))(np.float32(logits))
    return {name: float(value) for name, value in terms.items()}, gradient


def formula(case, batch, logits, reference, replies):
    """The same terms in float64, from one reply at a time."""

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    log_softmax = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    log_probs = np.take_along_axis(log_softmax, batch.targets[..., None], -1)[..., 0]
    ratio = np.array([(log_probs - reference)[at].sum() for _, at in replies])
    mean = np.array([log_probs[at].mean() for _, at in replies])
    is_good, more = np.array([segment % 2 == 0 for segment, _ in replies]), {}
    rewards = {"orpo": 0.3 * mean, "simpo": 2.5 * mean}.get(case, 0.3 * ratio)
    chosen, rejected = rewards[is_good], rewards[~is_good]
    if case == "kto":
        good, bad = ratio[is_good] - KL, KL - ratio[~is_good]
        losses = [*1.5 * (1 - sigmoid(0.3 * good)), *0.7 * (1 - sigmoid(0.3 * bad))]
        more = {"accuracy": np.append(good, bad) > 0, "kl": KL}
    elif case == "orpo":
        odds = np.exp(mean) / (1 - np.exp(mean))
        more = {"nll_loss": -mean[::2], "log_odds_ratio": np.log(odds[::2] / odds[1::2])}
        losses = more["nll_loss"] - 0.3 * np.log(sigmoid(more["log_odds_ratio"]))
    elif case == "simpo":
        losses = -np.log(sigmoid(chosen - rejected - 0.8))
    elif case == "dpo ipo":
        each = ratio / [len(at[1]) for _, at in replies]
        losses = (each[::2] - each[1::2] - 1 / 0.6) ** 2
    else:
        right, wrong = -np.log(sigmoid(chosen - rejected)), -np.log(sigmoid(rejected - chosen))
        smoothed, robust = 0.8 * right + 0.2 * wrong, (0.8 * right - 0.2 * wrong) / 0.6
        losses = {"dpo": right, "dpo smoothed": smoothed, "dpo robust": robust}[case]
    terms = {"loss": losses, "chosen_reward": chosen, "rejected_reward": rejected, **more}
    terms["margin"] = chosen.mean() - rejected.mean()
    if case != "kto":
        terms["accuracy"] = chosen > rejected
    return {name: np.mean(values) for name, values in terms.items()}


@pytest.mark.parametrize("case", CASES)
def test_the_terms_and_the_gradient_follow_the_formula(case):
    batch, logits, reference, replies = inputs(case)
    terms, gradient = ours(case, batch, logits, reference)
    assert terms == pytest.approx(formula(case, batch, logits, reference, replies), abs=1e-5)

    def loss(step):
        return formula(case, batch, logits + step, reference, replies)["loss"]

    steps = 1e-6 * np.eye(logits.size).reshape(-1, *logits.shape)
    expected = np.reshape([(loss(step) - loss(-step)) / 2e-6 for step in steps], logits.shape)
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_orpo_is_finite_where_replies_are_certain():
    batch, _, reference, replies = inputs("orpo")
    is_target = np.eye(3)[batch.targets]
    leads = np.where(batch.segments % 2, 7.0, 9.0)[..., None]
    terms, _ = ours("orpo", batch, leads * is_target, reference)
    expected = formula("orpo", batch, leads * is_target, reference, replies)
    assert terms["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    terms, gradient = ours("orpo", batch, 40 * is_target, reference)
    assert np.isfinite([*terms.values()]).all() and np.abs(gradient).max() < 1


def test_ipo_refuses_label_smoothing():
    with pytest.raises(UserError, match="no part of IPO's loss"):
        tiny.config("train.objective=dpo", "dpo={loss_type: ipo, label_smoothing: 0.1}")


def trl_loss(case, log_probs, reference, mask, is_good):
    """TRL's own loss code, given `[replies, length]` arrays with the chosen ones first."""
    import torch

    def model_of(values):
        zeros = torch.zeros_like(values)
        fields = {"log_probs": values * mask, "entropy": zeros, "mean_logits": zeros}
        return lambda **_: SimpleNamespace(**fields, is_top1=zeros.bool())

    model, gather = model_of(log_probs), lambda x: x
    trainer = SimpleNamespace(
        **{"beta": 0.3, "aux_loss_enabled": False, "precompute_ref_logps": True, "_tp_size": 1},
        **{"_total_train_tokens": 0, "_metrics": {"train": defaultdict(list)}},
        accelerator=SimpleNamespace(device="cpu", gather=gather, gather_for_metrics=gather),
        model=SimpleNamespace(training=True),
    )
    means, totals = (log_probs * mask).sum(1) / mask.sum(1), (reference * mask).sum(1)
    whole = torch.nn.functional.pad(mask, (1, 0)).long()
    given = {"input_ids": whole, "attention_mask": whole, "completion_mask": whole}
    if case == "orpo":  # Its cross-entropy is not the paper's.
        from trl.experimental.orpo import ORPOTrainer

        odds_term = ORPOTrainer.odds_ratio_loss(trainer, *means.chunk(2))[0]
        return (-means[is_good] - odds_term).mean()
    if case == "simpo":
        from trl.experimental.cpo import CPOTrainer

        vars(trainer).update(beta=2.5, simpo_gamma=0.8, loss_type=case, alpha=0, label_smoothing=0)
        return CPOTrainer.cpo_loss(trainer, *means.chunk(2))[0].mean()
    if case == "kto":
        from trl import KTOTrainer

        vars(trainer).update(loss_type=case, desirable_weight=1.5, undesirable_weight=0.7)
        vars(trainer).update(calculate_KL=True, _compute_kl_logps=lambda *_: totals + KL)
        given |= {"label": is_good, "ref_logps": totals, "ref_KL_logps": totals}
        return KTOTrainer._compute_loss(trainer, model, given, False)
    from trl import DPOTrainer

    vars(trainer).update(loss_types=[case[4:] or "sigmoid"], loss_weights=[1], label_smoothing=0.2)
    vars(trainer).update(ld_alpha=None, f_divergence_type="reverse_kl", use_weighting=False)
    given |= {"ref_chosen_logps": totals[is_good], "ref_rejected_logps": totals[~is_good]}
    return DPOTrainer._compute_loss(trainer, model, given, False)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:You are importing from .trl.experimental")
@pytest.mark.parametrize("case", [case for case in CASES if case != "dpo smoothed"])
def test_the_loss_and_the_gradient_are_trls(case):
    import torch

    batch, logits, reference, replies = inputs(case)
    terms, gradient = ours(case, batch, logits, reference)
    replies.sort(key=lambda reply: reply[0] % 2)
    rows, mask = [row for _, (row, _) in replies], torch.zeros(len(replies), 14)
    for number, (_, (_, columns)) in enumerate(replies):
        mask[number, columns] = 1
    leaf = torch.tensor(logits, requires_grad=True)
    log_probs = leaf.log_softmax(-1).gather(-1, torch.tensor(batch.targets).long()[..., None])
    is_good = torch.tensor([segment % 2 == 0 for segment, _ in replies])
    loss = trl_loss(case, log_probs[rows, :, 0], torch.tensor(reference[rows]), mask, is_good)
    loss.backward()
    assert terms["loss"] == pytest.approx(loss.item(), abs=1e-5)
    np.testing.assert_allclose(gradient, leaf.grad, atol=1e-6)
