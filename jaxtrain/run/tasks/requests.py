"""lm-eval's back end. It turns requests into ids as lm-eval's own for transformers does."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from pydantic import ValidationError

from jaxtrain.core.activity import activity
from jaxtrain.core.errors import UserError, either
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.example_types import Conversation, Message
from jaxtrain.data.readers.picture_parts import listed_pictures
from jaxtrain.data.readers.pictures import prompt_with_pictures
from jaxtrain.data.tokenization.pictures import expanded
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.generation.config import Sampling
from jaxtrain.run.prompt_encoding import measured
from jaxtrain.run.tasks.pictures import Packed, packed

log = logging.getLogger(__name__)

Ask: TypeAlias = Callable[[str, list[Any]], list[Any]]
"""Has the model "score" pairs of ids, or "generate" from pairs of ids and sampling settings.

A pair whose first ids show pictures is followed by those, `packed`, and by where they start.
"""

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "top_k": 0, "min_p": 0}
"""transformers' arguments, with the values at which they do nothing."""
_CUT_HERE = "JAXTRAIN_CUT_HERE "
_AT_ONCE = 4096
"""How many requests are tokenised, and sent to the other processes, together."""
_WITH_PICTURES = 256
"""The same for requests with pictures."""


class _Context(NamedTuple):
    """A request's text, which has one token for each of its pictures."""

    text: str
    pictures: Sequence[Packed] = ()


class Backend(LM):
    """A model of `max_length` positions. A longer context loses its start."""

    tokenizer_name = "jaxtrain"
    MULTIMODAL = True
    """Any task is accepted, so that a model with no tower can give its own reason."""

    def __init__(self, tokenizer: Tokenizer, data: DataConfig, max_length: int, ask: Ask) -> None:
        super().__init__()
        self._tokenizer, self._max_length, self._ask = tokenizer, max_length, ask
        self._data = data
        self._chats: dict[str, tuple[list[Message], bool]] = {}
        """What each text was rendered from, since lm-eval gives its pictures only later."""
        self.truncated = Counter[str]()
        """For each task, the requests whose context was cut."""

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        answers = []
        # Beside a document's requests, those with no context ask how likely a choice is anyway.
        conditioned = {(each.task_name, each.doc_id) for each in requests if each.args[0]}
        for some in _in_turn(requests, "Scoring"):
            contexts = self._contexts(some, conditioned)
            texts = [(c.text, r.args[1]) for c, r in zip(contexts, some, strict=True)]
            starts = self._encode([context.rstrip() for context, _ in texts])
            wholes = self._encode([context + continuation for context, continuation in texts])
            answers += self._ask("score", [*map(self._pair, some, starts, wholes, contexts)])
        return answers

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        totals = []
        for some in _in_turn(requests, "Scoring"):
            documents = [
                [*get_rolling_token_windows(ids, self._first_id(), self._max_length, 1)]
                for ids in self._encode([request.args[0] for request in some])
            ]
            pairs = [make_disjoint_window(window) for each in documents for window in each]
            answers = iter(self._ask("score", pairs))
            totals += [sum((p for p, _ in islice(answers, len(each))), 0.0) for each in documents]
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        tokenizer, texts, repeats = self._tokenizer, [], Counter[int]()
        for some in _in_turn(requests, "Generating for"):
            prompts, contexts = [], self._contexts(some)
            encoded = self._encode([context.text for context in contexts])
            for request, ids, context in zip(some, encoded, contexts, strict=True):
                # A task's `repeats` come as the same object, and each is a draw of its own.
                repeats[id(request)] += 1
                prompts.append(self._prompt(request, ids, context, seed=repeats[id(request)]))
            for (_, settings, *_), ids in zip(prompts, self._ask("generate", prompts), strict=True):
                plain = (i for i in ids if i < tokenizer.vocab_size)
                text = tokenizer.decode(i for i in plain if i not in tokenizer.special_ids)
                texts.append(postprocess_generated_text(text, settings["stop"], None))
        return texts

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The conversation's text. With no generation prompt, its last message is left open."""
        text = self._render(Conversation(chat_history), add_generation_prompt)
        if self._data.picture_format:
            self._chats[text] = chat_history, add_generation_prompt
        return text

    def _render(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        *earlier, last = conversation.messages
        if not add_generation_prompt:
            last = last | {"content": last["content"] + _CUT_HERE}
        conversation = conversation._replace(messages=[*earlier, last])
        try:
            chat = self._tokenizer.chat_for(conversation)
            text = chat.write(conversation, lambda _: None, add_generation_prompt)[1].text
        except TemplateError as error:
            raise UserError(f"the chat template {error}") from None
        if add_generation_prompt:
            return text
        start = text[: text.rindex(_CUT_HERE.strip())]
        return start if _CUT_HERE in text else start.rstrip()  # The template may trim messages.

    def _contexts(
        self, requests: list[Instance], conditioned: Collection[tuple] = ()
    ) -> list[_Context]:
        """Each request's context. A document's choices share theirs."""
        known, contexts = dict[tuple, _Context](), []
        for request in requests:
            text, document = request.args[0], (request.task_name, request.doc_id)
            if not _visuals(request) or (not text and document in conditioned):
                contexts.append(_Context(text))
                continue
            if (text, document) not in known:
                known[text, document] = self._with_pictures(request)
            contexts.append(known[text, document])
        return contexts

    def _with_pictures(self, request: Instance) -> _Context:
        given, is_prompt = self._chats.get(request.args[0], (request.args[0], True))
        activity.beat()
        try:
            prompt = prompt_with_pictures(
                given, _visuals(request), self._data.read_options(), _where(request)
            )
        except UserError as error:
            raise UserError(f"{_where(request)}: {error}") from None
        assert not isinstance(prompt, str)
        pictures = [packed(each, self._data) for each in measured(prompt.pictures, self._data)]
        if isinstance(prompt, Conversation):
            return _Context(self._render(prompt, is_prompt), pictures)
        return _Context(self._tokenizer.picture_chat().plain(prompt.prompt), pictures)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, after the tokenizer's BOS unless the text begins with that."""
        distinct = [*dict.fromkeys(texts)]
        encoded = zip(distinct, self._tokenizer.encode_batch(distinct), strict=True)
        ids = {text: self._tokenizer.prefix_for(own) + own.tolist() for text, own in encoded}
        return [ids[text] for text in texts]

    def _first_id(self) -> int:
        """The token that stands for an empty context."""
        tokenizer = self._tokenizer
        if (first := tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id) is None:
            raise UserError(f"{tokenizer.name} has no token to begin a text; set data.eos_token")
        return first

    def _pair(
        self, request: Instance, context: list[int], whole: list[int], shown: _Context
    ) -> tuple:
        """The context's ids and the continuation's, which takes the space between the two."""
        if len(whole) <= len(context):  # One token spans the two, so it is the continuation's.
            shared = next(
                (at for at, token in enumerate(whole) if token != context[at]), len(whole) - 1
            )
            context = whole[:shared]
        if not context and whole[:1] == [self._first_id()]:
            context = whole[:1]
        continuation, most = whole[len(context) :], self._max_length
        if not (request.args[1] and continuation):
            raise UserError(f"{_where(request)} has an empty continuation; mend the task")
        if len(continuation) > most:
            raise UserError(
                f"{_where(request)} has a continuation of {len(continuation):,} tokens, and the "
                f"model {most:,} positions; raise model.max_positions, or leave the task out"
            )
        ids, *pictures = self._fitted(request, context, shown, most + 1 - len(continuation))
        return ids, continuation, *pictures

    def _prompt(self, request: Instance, ids: list[int], shown: _Context, seed: int) -> tuple:
        """The prompt's ids, and its `Sampling` as JSON."""
        given = dict(normalize_gen_kwargs(request.args[1]))
        count, stop = given.pop("max_gen_toks"), tuple(filter(None, given.pop("until")))
        temperature = 1.0 if given.pop("do_sample") else 0.0
        given = {k: v for k, v in given.items() if v is not None and v != _NEUTRAL.get(k)}
        name = f"the task {request.task_name} has generation_kwargs"
        if unknown := sorted(given.keys() - {*_SETTINGS}):
            known = either(("until", "max_gen_toks", "do_sample", *_SETTINGS))
            raise UserError(f"{name}.{unknown[0]}, which jaxtrain lacks; use only {known}")
        if count >= self._max_length:
            raise UserError(
                f"{name}.max_gen_toks={count}, which leaves no room in the model's "
                f"{self._max_length:,} positions; lower it, or raise model.max_positions"
            )
        settings = {"temperature": temperature, **given, "max_tokens": count, "seed": seed}
        try:
            Sampling(**settings, stop=stop)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = fault["msg"].removeprefix("Input ")
            raise UserError(f"{name}.{fault['loc'][0]}={fault['input']}, which {cause}") from None
        ids, *pictures = self._fitted(request, ids, shown, self._max_length - count)
        return ids, settings | {"stop": stop}, *pictures

    def _fitted(self, request: Instance, context: list[int], shown: _Context, room: int) -> tuple:
        """The context's ids, and any pictures with their starts. With those it is never cut."""
        if shown.pictures and (form := self._data.picture_format):
            context, starts = expanded(context, [grid for *_, grid in shown.pictures], form)
            if len(context) > room:
                fewer = ", or lower model.vision.max_pixels" * (form.resize == "native")
                raise UserError(
                    f"{_where(request)} has {len(context):,} tokens with its pictures, and there "
                    f"is room for {room:,}; raise model.max_positions{fewer}"
                )
            return context, shown.pictures, starts
        if len(context) > room:
            self.truncated[request.task_name] += 1
        return (context[-room:] or [self._first_id()],)


def _in_turn(requests: list[Instance], doing: str) -> Iterator[list[Instance]]:
    size = _WITH_PICTURES if any(map(_visuals, requests)) else _AT_ONCE
    for at in range(0, len(requests), size):
        some = requests[at : at + size]
        log.info("%s requests %d to %d of %d", doing, at + 1, at + len(some), len(requests))
        activity.beat()
        yield some


def _visuals(request: Instance) -> list[object]:
    """What the task's `doc_to_image` gave."""
    return listed_pictures(request.args[2].get("visual")) if len(request.args) > 2 else []


def _where(request: Instance) -> str:
    return f"document {request.doc_id} of the task {request.task_name}"
