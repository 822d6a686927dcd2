"""A stand-in for the generation engine that says what it is told to, and tokenizers for it."""

import json

import numpy as np

from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.generation.request import Reply
from tests.support.vocabulary import SPECIALS, write_tokenizer


def with_tokens(folder, template, tokens=(), style="byte level", **settings):
    """A small tokenizer with a chat template, and more special tokens."""
    name = write_tokenizer(folder, style, ["<s>"], chat_template=template, **settings)
    spec = json.loads((folder / "tokenizer.json").read_text())
    for index, token in enumerate(sorted({*tokens} - {*SPECIALS}), len(spec["model"]["vocab"])):
        spec["added_tokens"].append(spec["added_tokens"][0] | {"id": index, "content": token})
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return load_tokenizer(DataConfig(tokenizer=name))


class Script:
    """Gives the episode of each draw its turns, as texts or as ids, with their stop tokens."""

    def __init__(self, tokenizer, *episodes):
        self.tokenizer, self.episodes, self.requests = tokenizer, [*map(list, episodes)], []

    def __call__(self, requests):
        self.requests.append(requests)
        return [self.reply(*each) for each in enumerate(requests)]

    def reply(self, index, request):
        turn = self.episodes[request.repeat].pop(0)
        whole = self.tokenizer.encode_batch([turn])[0].tolist() if isinstance(turn, str) else turn
        reply = Reply(index, request, ids=whole[: request.sampling.max_tokens])
        reply.logprobs, reply.entropies = [-1.0] * len(reply.ids), [2.0] * len(reply.ids)
        reply.finish_reason = "stop" if reply.ids == whole else "length"
        reply.routes = np.full((reply.length - 1, 1, 1), len(self.requests), np.int16)
        return reply
