import io
import json
import os
from unittest.mock import Mock

import numpy as np
import pytest
import tokenizers

from jaxtrain import UserError
from jaxtrain.cli.completions import converse, print_completions, prompts_in
from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenization.continuation import Continuation
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.families.gpt2 import Gpt2Config
from jaxtrain.models.families.llama import LlamaConfig
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import check_prompt, open_replies
from jaxtrain.run.samples import check_sample
from jaxtrain.run.text_generation import Writer
from jaxtrain.training.eval_config import SampleConfig
from tests.support import tiny

SIZES = {"layers": 1, "dim": 8, "heads": 1, "vocab_size": 256, "max_positions": 16}


class Scripted:
    """An engine that answers every prompt with the same bytes, one at a time."""

    def __init__(self, reply):
        self.reply, self.requests = reply, []

    def generate(self, requests, stop_ids, batch_size):
        def budget(request):
            check_prompt(request.prompt, 256, 64)
            return request.sampling.max_tokens

        self.requests += requests
        for reply in reversed(open_replies(requests, budget)):
            if reply.finish_reason:
                yield reply
            while not reply.finish_reason:
                reply.extend([np.array([self.reply[len(reply.ids)]]), -np.ones(1)], stop_ids)
                yield reply


def scripted(text):
    writer = Writer(None, None, tiny.config(), load_tokenizer(DataConfig()), {255})
    writer._engine = Scripted(text.encode() + b"\xff")
    return writer


@pytest.mark.parametrize(
    ("settings", "text", "count", "reason"),
    [
        ({}, "aab東京c", 10, "stop"),
        ({"max_tokens": 3}, "aab", 3, "length"),
        ({"stop": ["京", "ab東"]}, "a", 6, "stop"),
        ({"stop": ["ac", "cd"]}, "aab東京c", 10, "stop"),
        ({"stop": "pa", "max_tokens": 2}, "aa", 2, "length"),
    ],
)
def test_a_reply_ends_before_a_stop_string_streamed_or_not(settings, text, count, reason):
    writer, sampling = scripted("aab東京c"), Sampling(**settings)
    (whole,) = writer.complete([writer.encode("p")], sampling)
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert len(whole.ids) == len(whole.logprobs) == count
    pieces = list(writer.stream(writer.encode("p"), sampling))
    assert "".join(pieces) == text and (len(text) == 1 or text not in pieces)


def test_characters_that_fall_back_to_bytes_spoil_no_text_and_hide_no_stop(tmp_path):
    """Llama 2's decoder drops a first space, and loses a run of bytes that starts mid-character."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    of = tokenizers.decoders
    steps = [of.Replace("▁", " "), of.ByteFallback(), of.Fuse(), of.Strip(" ", 1, 0)]
    made.decoder = of.Sequence(steps)
    made.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(DataConfig(tokenizer=str(tmp_path)))
    for text in ("東京都庁前", "東京都庁é", "東京🙂🙂"):
        after = Continuation(tokenizer, [256, *text.encode()], ["\n", " a"])
        for reply in ([*text.encode(), 10], [*text.encode(), 256], [256]):
            assert after.text(reply) == text * (len(reply) > 1)
            stops = [after.has_stop(reply[:count]) for count in range(1, len(reply) + 1)]
            assert stops == [False] * (len(reply) - 1) + [True]


def test_a_writer_that_is_interrupted_as_it_takes_weights_takes_them_again():
    writer, engine = Writer("old", None, None, None, ()), Mock()
    writer._build_engine = Mock(side_effect=[KeyboardInterrupt, engine])
    engine.update.side_effect = [KeyboardInterrupt, None]
    for takes, weights in ((writer._build_engine, "old"), (engine.update, "new")):
        with pytest.raises(KeyboardInterrupt):
            writer.engine()
        assert writer.engine() is writer.engine() is engine
        assert [call.args for call in takes.call_args_list] == [(weights,)] * 2
        writer.update("new")


def test_prompts_come_from_a_file_and_never_from_what_is_left_in_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"pipe": "is a pipe", "absent": "is not a file", "": "not a file"}.items():
        with pytest.raises(UserError, match=f"--prompts.*{cause}"):
            prompts_in(str(tmp_path / name), DataConfig())
    (tmp_path / "a.txt").write_text("a\nb")
    assert prompts_in(str(tmp_path / "a.txt"), DataConfig()) == ["a", "b"]


def test_each_request_has_its_own_stops_and_a_repeated_one_draws_anew():
    writer, plain = scripted("abc"), Sampling()
    results = writer.complete(map(writer.encode, "xxyx"), [plain, Sampling(stop="b"), plain, plain])
    assert [result.text for result in results] == ["abc", "a", "abc", "abc"]
    assert [request.repeat for request in writer.engine().requests] == [0, 0, 0, 1]


def test_the_other_prompts_finish_when_one_is_refused(capsys):
    prompts = ["a", "b" * 65, "\udcff", "d"]
    with pytest.raises(UserError, match="2 of 4 prompt"):
        print_completions(scripted("!"), prompts, Sampling(), None, as_json=True)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["prompt"] for line in lines] == prompts
    assert [line["completion"] for line in lines] == ["!", "", "", "!"]
    assert "65 tokens, and the model 64" in lines[1]["error"] and "UTF-8" in lines[2]["error"]


@pytest.mark.parametrize(
    ("is_typed", "last"),
    [
        (False, b"System:\ns\xff\nUser:\nb\xff\nAssistant:\n"),
        (True, b"System:\ns\xff\nUser:\na\xff\nAssistant:\n!\xff\nUser:\nb\xff\nAssistant:\n"),
    ],
)
def test_typed_lines_are_one_conversation_and_piped_ones_are_not(
    monkeypatch, capsys, is_typed, last
):
    lines, writer = io.StringIO("a\n\nb\n"), scripted("!")
    lines.isatty = lambda: is_typed
    monkeypatch.setattr("sys.stdin", lines)
    converse(writer, Sampling(), [{"role": "system", "content": "s"}])
    assert bytes(writer.engine().requests[1].prompt) == last
    assert capsys.readouterr().out == "!\n!\n"


@pytest.mark.parametrize(
    ("model", "sample", "message"),
    [
        (Gpt2Config(**SIZES), {"prompt": "a" * 17}, "17 tokens, and the model 16 positions"),
        (Gpt2Config(**SIZES), {"prompt": "a", "chat": True}, "chat template fails: no"),
        (LlamaConfig(**SIZES | {"vocab_size": 64}), {"prompt": "a"}, "token 97"),
        (LlamaConfig(**SIZES), {"prompt": "a", "max_tokens": 10**9}, "32,768 at most"),
    ],
)
def test_a_sample_that_would_fail_is_refused_ahead(tmp_path, model, sample, message):
    (template := tmp_path / "a.jinja").write_text("{{ raise_exception('no') }}")
    tokenizer = load_tokenizer(DataConfig(chat_template=str(template)))
    check_sample(SampleConfig(prompt="0" * 16), tokenizer, model, DataConfig())
    with pytest.raises(UserError, match=rf"sample\.prompt.*{message}"):
        check_sample(SampleConfig(**sample), tokenizer, model, DataConfig())
