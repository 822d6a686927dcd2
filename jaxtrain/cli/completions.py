"""Prints completions as they are generated, and holds a conversation on the terminal."""

import hashlib
import itertools
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import jax

from jaxtrain.core.errors import UserError, printable
from jaxtrain.core.files import explain_os_errors
from jaxtrain.core.types import Json
from jaxtrain.data.config import DataConfig
from jaxtrain.data.discovery.paths import single_file
from jaxtrain.data.example_types import PICTURE, Conversation, Message
from jaxtrain.data.readers.picture_parts import TAG
from jaxtrain.data.readers.prompts import read_prompts
from jaxtrain.models.generation.config import Sampling
from jaxtrain.parallel import hosts
from jaxtrain.run.prompt_encoding import Encoded, Parsed, parsed
from jaxtrain.run.text_generation import Completion, Writer

log = logging.getLogger(__name__)


def prompts_in(name: str, data: DataConfig) -> list[Parsed]:
    def read() -> list[Parsed]:
        with explain_os_errors(f"read --prompts {name}", UserError):
            if not (path := single_file(name, "--prompts")):
                raise UserError(f"--prompts: {name} is not a file; name one that has the prompts")
            return read_prompts(path, data.read_options())

    prompts = hosts.together(read)
    # A picture's folder may differ between hosts. Its pixels are compared when they are read.
    shown = ascii([p if isinstance(p, str) else p._replace(pictures=()) for p in prompts])
    hosts.check_same("file of prompts", hashlib.sha256(shown.encode()).hexdigest())
    return prompts


def print_completions(
    writer: Writer,
    prompts: Sequence[Parsed],
    sampling: Sampling,
    history: list[Message] | None,
    as_json: bool = False,
) -> None:
    """Prints each text with what follows it or, for a chat or given a `history`, the reply alone.

    A prompt that is refused is named on standard error, and fails the command once all have ended.
    """

    def encode(prompt: Parsed) -> Encoded:
        if history is not None:
            prompt = _after(Conversation(history), parsed(prompt, writer.data, chat=True))
        return writer.encode(prompt)

    texts = (_as_given(prompt)["prompt"] for prompt in prompts)
    leads = [text if history is None and isinstance(text, str) else "" for text in texts]
    if len(prompts) == jax.process_count() == 1 and not as_json:
        pieces = writer.stream(encode(prompts[0]), sampling)
        first = next(pieces)  # Or a refusal would follow the prompt.
        _print_stream(itertools.chain([leads[0], first], pieces))
        return
    refused = 0
    for index, result in enumerate(writer.write(prompts, encode, sampling)):
        refused += result.finish_reason == "refused"
        if not hosts.is_primary():
            continue
        if result.error:
            log.error("Prompt %d is refused: %s", index + 1, result.error)
        if as_json:
            print(json.dumps(_as_json(prompts[index], result)), flush=True)
        elif not result.error:
            _print_stream(["\n" * (index > 0) + leads[index], result.text])
    if refused:
        raise UserError(f"{refused} of {len(prompts)} prompt(s) refused; the causes are above")


def converse(
    writer: Writer, sampling: Sampling, history: list[Message], images: Sequence[object] = ()
) -> None:
    """Answers each line of standard input: as one conversation if typed, and alone if piped.

    The pictures go with a conversation's first line.
    """
    if jax.process_count() > 1:
        raise UserError("a conversation needs one process; give --prompt")
    if is_typed := sys.stdin.isatty():
        log.info("Type a message and Enter; Ctrl-D ends the conversation.")
    asked, refused, earlier = Counter[str](), 0, Conversation(history)
    for said in _lines(is_typed):
        try:
            conversation = _after(earlier, parsed(said, writer.data, True, images))
            reply = _print_stream(writer.stream(writer.encode(conversation), sampling, asked[said]))
        except UserError as error:
            log.error("That message is refused: %s", error)
            refused += 1
            continue
        asked[said] += 1
        if is_typed:
            turns = [*conversation.messages, {"role": "assistant", "content": reply}]
            earlier, images = conversation._replace(messages=turns), ()
    if refused and not is_typed:
        raise UserError(f"{refused} line(s) refused; the causes are above")


def _after(earlier: Conversation, prompt: Parsed) -> Conversation:
    """The turns of `prompt` after the earlier ones. A chat's own system turn replaces those."""
    assert isinstance(prompt, Conversation)
    if prompt.messages[0]["role"] == "system":
        return prompt
    turns, pictures = earlier.messages + prompt.messages, earlier.pictures + prompt.pictures
    return prompt._replace(messages=turns, pictures=pictures)


def _as_given(prompt: Parsed) -> Json:
    """The text or the messages of a prompt, and the names of any pictures."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    names = [ref.name for ref in prompt.pictures]
    given = (
        prompt.messages if isinstance(prompt, Conversation) else prompt.prompt.replace(PICTURE, TAG)
    )
    return {"prompt": given} | ({"images": names} if names else {})


def _as_json(prompt: Parsed, result: Completion) -> Json:
    return {
        **_as_given(prompt),
        "completion": result.text,
        "tokens": result.ids,
        "logprobs": result.logprobs,
        "finish_reason": result.finish_reason,
    } | ({"error": result.error} if result.error else {})


def _lines(is_typed: bool) -> Iterator[str]:
    """The lines of standard input that are not blank."""
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _print_stream(pieces: Iterable[str]) -> str:
    """Prints a text as it comes, and returns it. It cannot send commands to a terminal."""
    text = ""
    for piece in pieces:
        safe = "\t".join(map(printable, piece.split("\t"))) if sys.stdout.isatty() else piece
        print(safe, end="", flush=True)
        text += piece
    print()
    return text
