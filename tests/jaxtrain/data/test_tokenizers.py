import json

import pytest
import tokenizers

from jaxtrain import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.store import tokenise
from jaxtrain.data.tokenizers import load_tokenizer
from tests.support.vocabulary import SPECIALS, tokenizer_json

BOS, EOS, END = range(len(SPECIALS))


@pytest.fixture
def load(tmp_path):
    def load(spec, **settings):
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
        return load_tokenizer(DataConfig(tokenizer=str(tmp_path), **settings))

    return load


@pytest.mark.parametrize("style", ["byte level", "sentencepiece"])
def test_a_long_file_gets_the_tokens_of_one_call_to_the_library(load, style, tmp_path):
    text = "the cat sat on the mat.\n\n  then the hat, at that\n" * 6000
    (tmp_path / "long.txt").write_text(text)
    spec = tokenizer_json(style, before=["<s>"])
    whole = tokenizers.Tokenizer.from_str(json.dumps(spec))
    expected = (whole.compile() if hasattr(whole, "compile") else whole).encode(text).ids
    spec["truncation"] = {
        "max_length": 8,
        "strategy": "LongestFirst",
        "stride": 0,
        "direction": "Right",
    }
    assert tokenise([tmp_path / "long.txt"], load(spec)).tokens.tolist() == [*expected, EOS]
    assert len(expected) < 0.8 * len(text)


@pytest.mark.parametrize(
    ("before", "after", "settings", "prefix", "suffix"),
    [
        ([], [], {}, [], [EOS]),
        (["<s>"], ["</s>"], {}, [BOS], [EOS]),
        ([], ["<end>"], {}, [], [END]),
        (["<s>"], [], {"eos_token": "<end>"}, [BOS], [END]),
    ],
)
def test_a_document_has_one_beginning_and_one_end(load, before, after, settings, prefix, suffix):
    tokenizer = load(tokenizer_json("byte level", before, after), **settings)
    assert (tokenizer.prefix, tokenizer.suffix) == (prefix, suffix)


def test_the_end_that_the_tokenizers_config_declares_is_used(load, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    assert load(tokenizer_json("byte level")).suffix == [END]


def test_another_tokenizer_gets_another_store(load, tmp_path):
    (tmp_path / "a.txt").write_text("the cat")
    choices = [load(tokenizer_json("byte level"), eos_token=token) for token in ("</s>", "<end>")]
    choices.append(load(tokenizer_json("sentencepiece")))
    assert len({tokenise([tmp_path / "a.txt"], choice).digest for choice in choices}) == 3


def test_a_bad_tokenizer_is_explained(load):
    with pytest.raises(UserError, match=r"is not a tokenizer\.json"):
        load({"vocab": {}})
    with pytest.raises(UserError, match="has no token '<stop>'"):
        load(tokenizer_json("byte level"), eos_token="<stop>")
    with pytest.raises(UserError, match="no file gpt2"):
        load_tokenizer(DataConfig(tokenizer="gpt2"))
