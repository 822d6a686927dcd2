import json

import pytest
import tokenizers

from jaxtrain import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.store import tokenise
from jaxtrain.data.tokenizers import load_tokenizer
from tests.support.chats import TEMPLATES
from tests.support.vocabulary import SPECIALS, tokenizer_json, write_tokenizer

BOS, EOS, END = range(len(SPECIALS))


def stored(path, tokenizer):
    return tokenise([path], None, tokenizer, "lm")[0].parts[0]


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
    assert stored(tmp_path / "long.txt", load(spec)).tokens.tolist() == [*expected, EOS]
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
    assert len({stored(tmp_path / "a.txt", choice).digest for choice in choices}) == 3


def test_a_bad_tokenizer_is_explained(load, tmp_path):
    with pytest.raises(UserError, match=r"is not a tokenizer\.json"):
        load({"vocab": {}})
    with pytest.raises(UserError, match="has no token '<stop>'"):
        load(tokenizer_json("byte level"), eos_token="<stop>")
    for name, message in [
        ("a/tokenizer.json", "no file a/"),
        (tmp_path / "..", "has no tokenizer"),
    ]:
        with pytest.raises(UserError, match=f"data.tokenizer: .*{message}"):
            load_tokenizer(DataConfig(tokenizer=str(name)))


def test_a_text_that_spells_its_bos_gets_no_second_one(load, tmp_path):
    tokenizer = load(tokenizer_json("byte level", before=["<s>"]))
    (tmp_path / "a.txt").write_text("<s>the")
    the = tokenizer.encode(["the"])[0].tolist()
    assert tokenizer.encode_prompt("the") == tokenizer.encode_prompt("<s>the") == [BOS, *the]
    assert stored(tmp_path / "a.txt", tokenizer).tokens.tolist() == [BOS, *the, EOS]
    assert (tokenizer.bos_id, tokenizer.eos_id) == (BOS, EOS)


def test_decoding_shows_special_tokens_and_survives_any_ids():
    tokenizer = load_tokenizer(DataConfig())
    assert tokenizer.decode([*"é".encode(), 255, 999, 104, 0xC3]) == "é<|endoftext|>\ufffdh\ufffd"


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.jinja", "X"),
        ("chat_template.json", {"chat_template": "X"}),
        ("tokenizer_config.json", {"chat_template": "X"}),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": "X"}]}),
    ],
)
def test_a_chat_template_is_found_wherever_a_model_keeps_it(load, tmp_path, file, content):
    (tmp_path / file).write_text(content if file.endswith("jinja") else json.dumps(content))
    tokenizer = load(tokenizer_json("byte level"))
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "X"
    (own := tmp_path / "own.jinja").write_text("Y")
    tokenizer = load(tokenizer_json("byte level"), chat_template=str(own))
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "Y"


TEXT = "the naïve\x01 cat ÿ\xa0\xad 東京\n\n 12 <|endoftext|><end>"
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture(params=["bytes", "own template", "other end"])
def saved(request, tmp_path):
    settings = {}
    if request.param != "bytes":
        template = {"chat_template": TEMPLATES["llama"]} if request.param == "own template" else {}
        settings["tokenizer"] = write_tokenizer(tmp_path / "model", before=["<s>"], **template)
        (tmp_path / "model/special_tokens_map.json").write_text('{"eos_token": "</s>"}')
        (tmp_path / "model/merges.txt").write_text("t h")
    if request.param == "other end":
        settings["eos_token"] = "<end>"
    tokenizer = load_tokenizer(DataConfig(**settings))
    tokenizer.save(tmp_path / "out", built_in=True)
    assert (tmp_path / "out/merges.txt").exists() == (request.param != "bytes")
    return tokenizer, str(tmp_path / "out")


def test_a_saved_tokenizer_loads_as_the_same(saved):
    def facts(t):
        return t.encode_prompt(TEXT), t.encode_chat(CHAT), t.suffix, t.stop_ids, t.vocab_size

    assert facts(load_tokenizer(DataConfig(tokenizer=saved[1]))) == facts(saved[0])


@pytest.mark.torch
def test_a_saved_tokenizer_is_the_same_in_transformers(saved):
    from transformers import AutoTokenizer

    ours, theirs = saved[0], AutoTokenizer.from_pretrained(saved[1])
    assert theirs.encode(TEXT) == ours.encode_prompt(TEXT)
    assert (theirs.eos_token_id, len(theirs)) == (ours.eos_id, ours.vocab_size)
    chat = theirs.apply_chat_template(CHAT, add_generation_prompt=True)
    assert chat["input_ids"] == ours.encode_chat(CHAT)
