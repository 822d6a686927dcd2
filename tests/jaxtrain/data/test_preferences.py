"""Preference data: replies with labels, and pairs under each objective that takes them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxtrain.core.errors import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.hf_datasets import as_file
from jaxtrain.data.resuming import prepare_text
from tests.support.records import SUFFIXES, in_an_empty_folder, turn, write_records  # noqa: F401


def corpus_of(path, objective="kto", **keys):
    config = DataConfig(**{"train": str(path), "seq_len": 64, "eval_fraction": 0.0} | keys)
    return prepare_text(config, objective, None, {})


def replies(corpus, batch=None):
    """Each trained reply's text, and whether its segment is chosen or desirable."""
    batch, found = batch or corpus.train(np.arange(len(corpus.train))), {}
    for targets, segments, weights in zip(
        batch.targets, batch.segments, batch.weights, strict=True
    ):
        for segment in np.unique(segments[weights > 0]):
            text = corpus.tokenizer.decode(targets[(segments == segment) & (weights > 0)])
            found[text.replace("<|endoftext|>", "")] = segment % 2 == 0
    return found


def labelled(*labels):
    return [{"prompt": "q", "completion": f"r{n}", "label": x} for n, x in enumerate(labels)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "labels", [(True, False), (1, 0), (1.0, 0.0), (1, -1), ("TRUE", "False"), ("yes", "no")]
)
def test_labels_are_read_as_people_save_them(labels, suffix):
    corpus = corpus_of(write_records(*labelled(*labels), suffix=suffix))
    assert replies(corpus) == {"r0": True, "r1": False}


@pytest.mark.parametrize(
    ("labels", "message"),
    [((1, 4), "does not say whether"), ((1, 0.5), "threshold"), ((1, 0, -1), "may mean neutral")],
)
def test_an_ambiguous_label_is_never_skipped(labels, message):
    with pytest.raises(UserError, match=f"line {len(labels)}.*{message}"):
        corpus_of(write_records(*labelled(*labels)), on_error="skip")


def test_a_missing_label_is_refused_or_skipped_and_another_column_is_suggested():
    path = write_records(*labelled(True, None))
    with pytest.raises(UserError, match=r"line 2.*needs each reply's label"):
        corpus_of(path)
    assert replies(corpus_of(path, on_error="skip")) == {"r0": True}
    path = write_records({"prompt": "q", "completion": "r", "thumbs_up": False})
    with pytest.raises(UserError, match=r"data.columns: \{label: thumbs_up\}"):
        corpus_of(path)
    assert replies(corpus_of(path, columns={"label": "thumbs_up"})) == {"r": False}
    with pytest.raises(UserError, match=r"kto needs a prompt.*plain text"):
        corpus_of(write_records({"text": "a review", "label": 1}))


def test_a_class_label_goes_by_its_names():
    features = {"label": {"names": ["good", "bad"], "_type": "ClassLabel"}}
    features |= {name: {"dtype": "string", "_type": "Value"} for name in ("prompt", "completion")}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.Table.from_pylist(labelled(0, 1)).replace_schema_metadata(metadata)
    pq.write_table(table, "a.parquet")
    assert replies(corpus_of("a.parquet")) == {"r0": True, "r1": False}
    dataset = pytest.importorskip("datasets").Dataset(table)
    assert replies(corpus_of(as_file([dataset]))) == {"r0": True, "r1": False}


@pytest.mark.parametrize("objective", ["lm", "sft", "distill", "dpo", "simpo"])
def test_no_other_objective_trains_on_an_undesirable_reply(objective):
    path = write_records(*labelled(True, False))
    corpus_of(path)  # Its token store is not theirs.
    with pytest.raises(UserError, match="kto"):
        corpus_of(path, objective, on_error="skip")
    fix = "give pairs" if objective in ("dpo", "simpo") else "desirable replies alone"
    with pytest.raises(UserError, match=fix):
        corpus_of(write_records(*labelled(False)), objective)


@pytest.mark.parametrize("stream", [False, True])
def test_kto_unpairs_pairs_and_judges_the_last_reply_of_a_chat(stream):
    chat = [turn("user", "q"), turn("assistant", "a"), turn("user", "r"), turn("assistant", "b")]
    path = write_records(
        {"prompt": "q", "chosen": "c", "rejected": "d"},
        {"messages": chat, "kto_tag": False},
        {"prompt": "q", "completion": "", "label": False},
        {"prompt": "r", "completion": "", "label": True},
    )
    corpus = corpus_of(path, stream=stream)
    batch = corpus.stream(0).take(8) if stream else None
    assert replies(corpus, batch) == {"c": True, "d": False, "b": False, "": False}
    report = corpus.report()
    assert "4 example(s), 1 desirable and 3 undesirable" in report
    assert "kto.desirable_weight from 3 to 4" in report


@pytest.mark.parametrize("stream", [False, True])
def test_the_halves_of_a_pair_are_held_out_together(stream):
    pairs = ({"prompt": f"{n}?", "chosen": f"{n} a", "rejected": f"{n} b"} for n in range(100))
    held_out = corpus_of(write_records(*pairs), eval_fraction=None, stream=stream)
    found = replies(held_out, held_out.eval(np.arange(len(held_out.eval))))
    assert len(found) == 20 and len({reply.split()[0] for reply in found}) == 10


def test_the_labels_are_in_the_digest_and_decide_the_advice():
    even, uneven = (
        corpus_of(write_records(*labelled(*labels))) for labels in ([1, 1, 0, 0], [1, 1, 1, 0])
    )
    assert even.digest != uneven.digest and "advises" not in "".join(even.describe())
    assert "kto.undesirable_weight from 2.25 to 3" in "".join(uneven.describe())


def test_the_pair_objectives_share_a_store_and_a_reward_model_reads_the_last_token():
    path = write_records({"prompt": "q", "chosen": "ab", "rejected": "c"})
    corpora = {name: corpus_of(path, name) for name in ("dpo", "orpo", "simpo", "reward")}
    paths = [corpus.sources[0].parts[0].store.path for corpus in corpora.values()]
    assert paths[0] == paths[1] == paths[2] != paths[3]
    dpo, reward = (corpora[name].train(np.arange(1)) for name in ("dpo", "reward"))
    for side in (0, 1):
        own = dpo.segments == side
        assert [*reward.tokens[reward.segments == side]] == [*dpo.tokens[own], dpo.targets[own][-1]]
    assert replies(corpora["reward"]) == replies(corpora["orpo"]) == {"ab": True, "c": False}
    with pytest.raises(UserError, match=r"train.objective=orpo needs a chosen and a rejected"):
        corpus_of(write_records({"text": "a"}), "orpo")


@pytest.mark.parametrize("stream", [False, True])
def test_a_reward_model_leaves_out_a_margin_only_if_told_to(stream):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    path = write_records(pair | {"margin": 0}, pair | {"margin": 0.5})
    with pytest.raises(UserError, match=r"line 2: 'margin' .* data\.ignore: \[margin\]"):
        corpus_of(path, "reward", stream=stream, on_error="skip")
    for objective, ignored in {"reward": ["margin"], "dpo": []}.items():
        assert "2 pair(s)" in corpus_of(path, objective, stream=stream, ignore=ignored).report()


@pytest.mark.parametrize("sides", [("chosen", "rejected"), ("rejected", "chosen")])
def test_truncation_leaves_the_shorter_answer_whole(sides, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "plain.jinja").write_text(template)
    path = write_records({"prompt": "abc", sides[0]: "x" * 29, sides[1]: "yz"})
    corpus = corpus_of(path, "simpo", seq_len=16, overlong="cut", chat_template="plain.jinja")
    batch = corpus.train(np.arange(1))
    long, short = (batch.weights[batch.segments == (side == "rejected")].sum() for side in sides)
    assert (long, short) == (7, 3)
