"""Turns prompts and chats into text, through the generation engine."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from flax import nnx
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.config.backends import paged_attention_backend, tower_attention_backend
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import Placed
from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenization.continuation import Continuation
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.engine import Engine
from jaxtrain.models.generation.request import FinishReason, Reply, Request
from jaxtrain.models.generation.shown import digest
from jaxtrain.models.generation.uncached import UncachedEngine
from jaxtrain.models.mtp import without_mtp
from jaxtrain.parallel.hosts import gather
from jaxtrain.parallel.memory import explain_memory_errors
from jaxtrain.planner.present import host_memory
from jaxtrain.run.prompt_encoding import Encoded, Prompt, encode_prompt, in_slices, parsed

T = TypeVar("T")

_TO_SAVE_MEMORY = "lower the batch size, set train.dtype=bfloat16, or use more devices"


@dataclass(frozen=True)
class Completion:
    """What a model generated for one prompt."""

    text: str
    """The text after the prompt, up to any stop string."""
    ids: list[int]
    """Its tokens, with those that spell a stop string, and without a stop token."""
    logprobs: list[float]
    """Each token's log-probability under the model, before any temperature, filter or penalty."""
    finish_reason: FinishReason
    """`stop` at a stop token or string, `length` when no more tokens were allowed, or `refused`."""
    error: str | None = None
    """Why the prompt was refused."""


class Writer:
    """An engine with its tokenizer. Every process makes the same calls, and gets the same text."""

    def __init__(
        self,
        module: nnx.Module,
        mesh: Mesh,
        config: Config,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
    ) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        self.batch_size: int | None = None
        self._mesh, self._config = mesh, config
        self._unread: nnx.Module | None = without_mtp(module)
        """Kept until the engine has made its own copy."""
        self._engine: Engine | UncachedEngine | None = None

    def update(self, module: nnx.Module) -> None:
        """Takes new weights of the same structure. Nothing is compiled again."""
        self.release()
        self._unread = without_mtp(module)

    def release(self) -> None:
        """Frees the KV cache and the weights, until `update` gives new ones."""
        self._unread = None
        if self._engine:
            self._engine.release()

    @property
    def data(self) -> DataConfig:
        """The section that says how a prompt's pictures are read."""
        return self._config.data

    def encode(self, prompt: Prompt, chat: bool = False, images: Sequence[object] = ()) -> Encoded:
        """Messages take the chat template, and with `chat` so does a user's text."""
        return encode_prompt(self.tokenizer, parsed(prompt, self.data, chat, images), self.data)

    def write(
        self,
        prompts: Iterable[T],
        encode: Callable[[T], Encoded],
        sampling: Sampling,
        adapters: Sequence[int] | None = None,
    ) -> Iterator[Completion]:
        """As `complete`, from prompts to `encode`. One for which that fails is refused alone."""

        def encoded(prompt: T) -> Encoded:
            try:
                return encode(prompt)
            except UserError as error:
                return Encoded([], error=str(error))

        return self.complete(map(encoded, prompts), sampling, adapters)

    def complete(
        self,
        prompts: Iterable[Encoded],
        sampling: Sampling | Sequence[Sampling],
        adapters: Sequence[int] | None = None,
    ) -> Iterator[Completion]:
        """Each prompt's completion, in order. A prompt that is given again draws anew."""
        samplings = itertools.repeat(sampling) if isinstance(sampling, Sampling) else sampling
        settings = zip(samplings, adapters or itertools.repeat(0), strict=False)
        seen = Counter[tuple]()
        for some in in_slices(prompts, self.data):
            requests, errors = [], [prompt.error for prompt, _ in some]
            for (prompt, pictures), (own, adapter) in zip(some, settings, strict=False):
                key = (tuple(prompt.ids), own, adapter, *(digest(p) for p, _ in pictures))
                requests.append(self._request(prompt.ids, pictures, own, seen[key], adapter))
                seen[key] += 1
            ended, shown = {}, 0
            for reply in self._generate(requests):
                if reply.finish_reason:
                    reply.error = errors[reply.index] or reply.error
                    ended[reply.index] = reply
                while shown in ended:
                    yield self._completion(ended.pop(shown))
                    shown += 1

    def replies(self, requests: Sequence[Request]) -> list[Reply]:
        """Each request's reply, in order. A refused one has an `error`, and no ids."""
        by_index = {reply.index: reply for reply in self._generate(requests)}
        return [by_index[index] for index in range(len(requests))]

    def stream(
        self, prompt: Encoded, sampling: Sampling, repeat: int = 0, adapter: int = 0
    ) -> Iterator[str]:
        """One completion's text, in pieces as it comes."""
        ((prompt, pictures),) = next(in_slices([prompt], self.data))
        continuation, shown = Continuation(self.tokenizer, prompt.ids, sampling.stop), 0
        for reply in self._generate(
            [self._request(prompt.ids, pictures, sampling, repeat, adapter)]
        ):
            if reply.error:
                raise UserError(prompt.error or reply.error)
            text = (
                self._completion(reply).text
                if reply.finish_reason
                else continuation.settled(reply.ids)
            )
            yield text[shown:]
            shown = max(shown, len(text))

    @explain_memory_errors(_TO_SAVE_MEMORY)
    def engine(self) -> Engine | UncachedEngine:
        """The engine, with the latest weights."""
        if self._engine is None:
            assert self._unread is not None, "a writer that was released needs new weights"
            self._engine = self._build_engine(self._unread)
        elif self._unread is not None:
            self._engine.update(self._unread)
        self._unread = None  # Only now, so that a call after Ctrl-C or an error starts again.
        return self._engine

    def _build_engine(self, module: nnx.Module) -> Engine | UncachedEngine:
        mesh, config = self._mesh, self._config
        if not isinstance(module, Decoder):
            return UncachedEngine(module, mesh, config.data.seq_len)
        return Engine(
            module,
            mesh,
            config.train.dtype,
            partial(_free_memory, mesh),
            choose_backend=paged_attention_backend,
            choose_attention=tower_attention_backend,
        )

    def _generate(self, requests: Sequence[Request]) -> Iterator[Reply]:
        with explain_memory_errors(_TO_SAVE_MEMORY):
            yield from self.engine().generate(requests, self.stop_ids, self.batch_size)

    def _request(
        self,
        prompt: Sequence[int],
        pictures: Sequence[Placed],
        sampling: Sampling,
        repeat: int,
        adapter: int,
    ) -> Request:
        has_stop = Continuation(self.tokenizer, prompt, sampling.stop).has_stop
        return Request(
            prompt, sampling, repeat, adapter, has_stop if sampling.stop else None, pictures
        )

    def _completion(self, reply: Reply) -> Completion:
        assert reply.finish_reason is not None
        request, count = reply.request, len(reply.ids)
        if count and reply.ids[-1] in self.stop_ids:
            count -= 1
        ids = reply.ids[:count]
        text = Continuation(self.tokenizer, request.prompt, request.sampling.stop).text(ids)
        return Completion(text, ids, reply.logprobs[:count], reply.finish_reason, reply.error)


def _free_memory(mesh: Mesh) -> int:
    """The bytes that are free on the fullest device. A CPU's devices share half of the host's."""
    devices = mesh.local_devices
    stats = [each for device in devices if (each := device.memory_stats())]
    free = [each["bytes_limit"] - each["bytes_in_use"] for each in stats if "bytes_limit" in each]
    return min(gather(min(free, default=host_memory() // 2 // max(len(devices), 1))))
