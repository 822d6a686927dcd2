"""GRPO's loss on fixed rollouts, against TRL's and against the papers' formulas in float64."""

from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest

from jaxtrain.models.predictions import Logits
from jaxtrain.training.objectives import REFERENCE
from jaxtrain.training.objectives.grpo import OLD_LOGPROBS, GroupRelativePolicy
from jaxtrain.training.rl.groups import Groups
from jaxtrain.training.rl.packing import Rows, pack
from tests.support import rollouts

VOCABULARY, MAX_TOKENS, ROWS = 11, 6, Rows(12, 16, microbatches=3)
REWARDS = np.array([1, 0, 0.5, 1, 2, 2, 2, 2, 0, 3, 0, 0], float)
"""Three groups, of which the second has no signal."""
CASES = {
    "default": {},
    "dapo": {"clip_high": 0.28, "updates": 2},
    "kl": {"beta": 0.3, "temperature": 0.7, "average": "sequence", "updates": 2},
    "dr_grpo": {"advantage": "dr_grpo", "updates": 2},
    "rloo": {"advantage": "rloo", "average": "sequence"},
    "gspo": {"ratio": "sequence", "clip": 0.05, "beta": 0.1, "updates": 2},
}


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


class Case:
    """A bigram model, whose weights are its logits, and rollouts that other weights have drawn."""

    def __init__(self, **settings):
        random = np.random.default_rng(0)
        self.config = config = rollouts.section(group_size=4, max_tokens=MAX_TOKENS, **settings)
        self.table = random.normal(size=(VOCABULARY, VOCABULARY))
        self.episodes = rollouts.uneven(len(REWARDS), VOCABULARY, MAX_TOKENS)

        def nearby(spread):
            return self.logprobs(self.table + random.normal(0, spread, self.table.shape))

        self.old = nearby(0.3 if config.updates > 1 else 0)
        self.reference, self.sampler = nearby(0.5), nearby(0.9)
        for episode, own in zip(self.episodes, self.sampler, strict=True):
            episode.logprobs = own.tolist()

    def logprobs(self, table):
        table = log_softmax(table / self.config.temperature)
        return [table[[e.prompt_ids[-1], *e.ids[:-1]], e.ids] for e in self.episodes]

    def advantages(self):
        groups = REWARDS.reshape(-1, 4)
        centred = groups - groups.mean(1, keepdims=True)
        return {
            "grpo": centred / (groups.std(1, ddof=1, keepdims=True) + 1e-4),
            "dr_grpo": centred,
            "rloo": groups - (groups.sum(1, keepdims=True) - groups) / 3,
        }[self.config.advantage].ravel()

    def ours(self):
        """The terms, and the loss's gradient, summed over the microbatches."""
        config, objective = self.config, GroupRelativePolicy(self.config)
        batch = Groups.of(self.episodes, REWARDS, config).batch(config, ROWS)
        kept = np.flatnonzero((self.advantages() != 0) | (config.beta > 0))
        more = {REFERENCE: self.reference} | (
            {OLD_LOGPROBS: self.old} if config.updates > 1 else {}
        )
        more = {name: [values[at] for at in kept] for name, values in more.items()}
        extras = batch.extras | pack([self.episodes[at] for at in kept], ROWS, more).extras

        def loss(table, batch):
            counts = objective.denominators(batch)
            parts = jax.tree.map(lambda x: x.reshape(-1, 3, *x.shape[1:]), batch)
            sums = jax.vmap(lambda own: objective.sums(Logits(table[own.tokens]), own), 1)(parts)
            terms = {name: value.sum() / counts[name] for name, value in sums.items()}
            return terms["loss"], terms

        gradient, terms = jax.jit(jax.grad(loss, has_aux=True))(
            np.float32(self.table), batch._replace(extras=extras)
        )
        return terms, gradient

    def formula(self, table):
        config, losses = self.config, []
        parts = self.logprobs(table), self.old, self.sampler, self.reference, self.advantages()
        for episode, new, old, sampler, reference, gain in zip(self.episodes, *parts, strict=True):
            own = np.array(episode.is_sampled)
            ratio = np.exp((new - old)[own].mean() if config.ratio == "sequence" else new - old)
            clipped = np.clip(ratio, 1 - config.clip, 1 + config.clip_high)
            weight = np.exp(old - sampler)
            weight *= (weight >= 0.5) & (weight <= 5)
            kl = (np.exp(reference - new) - (reference - new) - 1) * np.exp(new - old)
            losses.append(
                (config.beta * kl - weight * np.minimum(ratio * gain, clipped * gain))[own]
            )
        return {
            "token": np.concatenate(losses).mean(),
            "sequence": np.mean([each.mean() for each in losses]),
            "constant": np.concatenate(losses).sum() / (len(losses) * MAX_TOKENS),
        }[config.average]

    def padded(self, rows):
        return np.array([np.pad(row, (0, MAX_TOKENS - len(row))) for row in rows])


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_its_gradient_are_the_formulas(name):
    case = Case(**CASES[name])
    terms, gradient = case.ours()
    steps = 1e-6 * np.eye(case.table.size).reshape(-1, *case.table.shape)
    slopes = [(case.formula(case.table + d) - case.formula(case.table - d)) / 2e-6 for d in steps]
    assert terms["loss"] == pytest.approx(case.formula(case.table), abs=1e-6)
    np.testing.assert_allclose(gradient.ravel(), slopes, atol=1e-6)
    assert np.abs(slopes).max() > 0.01 and 0 < terms["masked"] < 0.6
    assert (terms["clipped"] > 0) == (case.config.updates > 1)


def test_the_temperature_is_in_the_scores():
    batch = pack([rollouts.episode([1], [0])], Rows(1, 1))
    objective = GroupRelativePolicy(rollouts.section(temperature=0.5))
    score = jax.jit(lambda logits: objective.score(Logits(logits), batch))(np.float32([[[2, 0]]]))
    assert score[0, 0] == pytest.approx(-0.0181, abs=1e-4)


@pytest.mark.torch
def test_the_loss_and_its_gradient_are_trls():
    torch, trl = pytest.importorskip("torch"), pytest.importorskip("trl")
    for name, settings in CASES.items():
        case = Case(**settings)
        config, table = case.config, torch.tensor(case.table, requires_grad=True)

        def logprobs(model, ids, mask, count, table=table, config=config, **_):
            found = (table / config.temperature).log_softmax(-1)[ids[:, :-1], ids[:, 1:]]
            return found, torch.zeros_like(found), None

        trainer = MagicMock(
            _get_per_token_logps_and_entropies=logprobs,
            _metrics=defaultdict(lambda: defaultdict(list)),
            accelerator=SimpleNamespace(
                num_processes=1,
                device="cpu",
                gather=lambda x: x,
                reduce=lambda x, **_: x,
                sync_gradients=True,
            ),
            args=SimpleNamespace(use_bias_correction_kl=True, delta=None, steps_per_generation=1),
            loss_type={"token": "dapo", "sequence": "grpo", "constant": "dr_grpo"}[config.average],
            importance_sampling_level=config.ratio,
            epsilon_low=config.clip,
            epsilon_high=config.clip_high,
            beta=config.beta,
            max_completion_length=MAX_TOKENS,
            current_gradient_accumulation_steps=1,
            top_entropy_quantile=1.0,
            off_policy_mask_threshold=None,
            aux_loss_enabled=False,
            _entropy_bonus_enabled=False,
            vllm_importance_sampling_mode="token_mask",
            vllm_importance_sampling_clip_min=0.5,
            vllm_importance_sampling_clip_max=5.0,
        )
        own = case.padded([episode.is_sampled for episode in case.episodes])
        inputs = {
            "prompt_ids": [episode.prompt_ids[-1:] for episode in case.episodes],
            "prompt_mask": np.ones((len(own), 1)),
            "completion_ids": case.padded([episode.ids for episode in case.episodes]),
            "completion_mask": case.padded([np.ones(len(e.ids)) for e in case.episodes]),
            "tool_mask": own,
            "num_items_in_batch": float(own.sum()),
            "advantages": case.advantages(),
            "sampling_per_token_logps": case.padded(case.sampler),
            "ref_per_token_logps": case.padded(case.reference),
        } | ({"old_per_token_logps": case.padded(case.old)} if config.updates > 1 else {})
        loss = trl.GRPOTrainer._compute_loss(
            trainer, None, {key: torch.tensor(value) for key, value in inputs.items()}
        )
        loss.backward()
        terms, gradient = case.ours()
        assert terms["loss"] == pytest.approx(loss.item(), abs=1e-6), name
        np.testing.assert_allclose(gradient, table.grad, atol=1e-6, err_msg=name)
