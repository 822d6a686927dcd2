"""The tokenizer: text to token ids and back, with special tokens and chat templates."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress, groupby
from operator import not_
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from jaxtrain.core.errors import UserError, either, suggest
from jaxtrain.core.object_cache import local_file
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.core.types import Json
from jaxtrain.data.chat.escaping import SEPARATOR, SpecialTokens, escaping_spec
from jaxtrain.data.chat.pictures import PictureChat, has_parts
from jaxtrain.data.chat.renderer import Chat, ChatOptions, built_in_template
from jaxtrain.data.chat.sandbox import TemplateLimitError
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.example_types import Conversation, Message
from jaxtrain.data.readers.options import NO_TOWER
from jaxtrain.data.tokenization import hf_files
from jaxtrain.data.tokenization.hf_files import BYTES_EOS, TokenizerFiles, added_token
from jaxtrain.data.tokenization.offsets import TokenLengths

_USUAL_EOS_TOKENS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")
_TAIL_CHARS = 16
_TEXT_TAG = re.compile("think|thought|reason|answer|solution", re.I)


def load_tokenizer(config: DataConfig, form: PictureFormat | None = None) -> "Tokenizer":
    """Loads `data.tokenizer`, or else `bytes`, for the pictures of `form` or of the config."""
    name = config.tokenizer or "bytes"
    if name == "bytes" and config.eos_token not in (None, *config.new_tokens):
        raise UserError(
            "data.eos_token does not apply to the bytes tokenizer; remove it, or add it to "
            "data.new_tokens"
        )
    files = hf_files.for_bytes() if name == "bytes" else hf_files.read(name)
    if config.eos_token is not None:
        files.settings["eos_token"] = config.eos_token
    if config.chat_template is not None:
        source = hf_files.read_template(local_file(config.chat_template, "data.chat_template"))
        files = replace(files, templates={"default": source})
    options = ChatOptions(config.template_args or {}, config.reasoning, config.ignore)
    kind = ByteTokenizer if name == "bytes" and not config.new_tokens else Tokenizer
    return kind(files, options, config.new_tokens).with_pictures(form or config.picture_format)


class Tokenizer:
    """A Hugging Face `tokenizer.json`, with its special tokens and its chat template."""

    vocab_size: int
    prefix: list[int]
    """The ids that begin every document."""
    suffix: list[int]
    """The ids that end it."""
    bos_id: int | None
    eos_id: int | None
    separators: set[str]
    """Added tokens at which text splits: what follows is tokenised as if nothing came before."""
    added_ids: set[int]
    """The ids of all added tokens, special or not."""
    special_ids: set[int]
    """The ids of the special tokens, which transformers can skip when it decodes."""
    new_tokens: dict[int, str]
    """Each of `data.new_tokens` by its id, whether or not the files had it already."""
    new_pieces: dict[int, list[int]]
    """For each of those that the files lacked, the ids that spelt it."""
    fingerprint: str
    """A hash that differs whenever the ids of a text or of a conversation might."""
    picture_format: PictureFormat | None = None
    """How the model takes a picture, if it takes any. It changes the ids of nothing else."""

    def __init__(
        self, files: TokenizerFiles, options: ChatOptions, new_tokens: Sequence[str] = ()
    ) -> None:
        self._files, self.name, self._options = files, files.name, options
        self._special = files.special_tokens()
        try:
            self._compile()
            self._as_published = dict(files.spec), dict(self._special), self.spell(self.prefix)
            self._apply_settings()
        except UserError:
            raise
        except Exception as error:  # The library raises plain exceptions.
            message = f"data.tokenizer: {self.name} is not a tokenizer.json: {error!r:.300}"
            raise UserError(message) from None

        self.new_tokens, self.new_pieces = {}, {}
        if new_tokens:
            self._add(new_tokens)

        added = files.spec["added_tokens"]
        self.added_ids = {token["id"] for token in added}
        self.special_ids = {token["id"] for token in added if token.get("special")}
        self._added = {t["content"]: bool(t.get("special")) for t in added if t["content"].strip()}
        plain = (t["content"] for t in added if not (t.get("normalized") or t.get("single_word")))
        self.separators = set(plain)
        self.vocab_size = max(self._encoder.get_vocab().values(), default=0) + 1
        self.bos_id, self.eos_id = self._id_of("bos_token"), self._id_of("eos_token")
        if self.eos_id is None and (eos := self._special.get("eos_token")):
            raise UserError(f"{self.name} has no token {eos!r}; set data.eos_token to one")
        if self.eos_id is not None and self.suffix[-1:] != [self.eos_id]:
            self.suffix.append(self.eos_id)
        self._suffix_texts = tuple(self.spell(self.suffix))
        self._suffix_chars = "".join(text[-1:] for text in self._suffix_texts)

        self.has_template = "default" in files.templates
        sources = self._sources(self.spell(self.prefix))
        self._chats = {
            name: Chat(text, self._special, self._added, options) for name, text in sources.items()
        }
        self._picture_chats: dict[str, PictureChat] = {}
        if options.template_args:
            self._check_template_args()
        facts = [tokenizers.__version__, files.spec, self._special, [*sources.values()], options]
        self.fingerprint = _fingerprint(*facts, *new_tokens)

    def with_pictures(self, form: PictureFormat | None) -> Self:
        """The same tokenizer, for a model that takes pictures in this format."""
        other = copy(self)
        other.picture_format, other._picture_chats = form, {}
        return other

    def added_id(self, text: str) -> int | None:
        """The id of the added token with this text, if there is one."""
        return self._encoder.token_to_id(text) if text in self._added else None

    def legacy_fingerprint(self, library_version: str) -> str:
        """This tokenizer's part of a token store's key under version 1 of the data rules."""
        spec, special, prefix = self._as_published
        return _fingerprint(library_version, spec, special, list(self._sources(prefix).values()))

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, with no prefix or suffix. It uses all cores."""
        # One character is found many times faster than two.
        is_escaped = [SEPARATOR[0] in text and SEPARATOR in text for text in texts]
        escaped_texts = list(compress(texts, is_escaped))
        try:
            usual = iter(_ids(self._encoder, list(compress(texts, map(not_, is_escaped)))))
            escaped = iter(_ids(self._escaping_encoder, escaped_texts) if escaped_texts else ())
        except Exception as error:
            raise UserError(f"data.tokenizer: {self.name} cannot encode: {error}") from None
        return [next(escaped if has_separator else usual) for has_separator in is_escaped]

    def suffix_for(self, text: str, is_reply: bool = False) -> list[int]:
        """The ids of the suffix that `text` lacks. A reply may end with the end-of-turn token."""
        if self.eos_id is None:
            special = [token for token, is_special in self._added.items() if is_special][:8]
            advice = f"such as {either(special)}" if special else "once you have added one to it"
            raise UserError(
                f"{self.name} names no token that ends a text, so a model could not learn to "
                f"stop; set data.eos_token to one, {advice}"
            )
        # Stripping the whole of a document would copy it.
        last = text[-_TAIL_CHARS:].rstrip()[-1:]
        if last and not is_reply and last not in self._suffix_chars:
            return self.suffix
        text = text.rstrip()
        if is_reply and text.endswith(self._turn_ends):
            return []
        spelt = (count for count, t in enumerate(self._suffix_texts, 1) if text.endswith(t))
        return self.suffix[max(spelt, default=0) :]

    def prefix_for(self, ids: np.ndarray) -> list[int]:
        """The ids of the prefix, unless `ids` already starts with them."""
        prefix = self.prefix
        return prefix if prefix and ids[: len(prefix)].tolist() != prefix else []

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt: with the prefix, and no suffix."""
        (ids,) = self.encode_batch([text])
        return self.prefix_for(ids) + ids.tolist()

    def encode_chat(
        self, messages: list[Message] | Conversation, is_prompt: bool = True
    ) -> list[int]:
        """The ids of a conversation under the chat template, with one for each picture.

        With `is_prompt`, they end with the generation prompt.
        """
        conversation = messages if isinstance(messages, Conversation) else Conversation(messages)
        try:
            chat = self.chat_for(conversation)
            text = chat.write(conversation, lambda _: None, is_prompt)[1].text
        except TemplateError as error:
            raise UserError(f"the chat template {error}") from None
        return self.encode(text) if chat.takes_prefix else self.encode_batch([text])[0].tolist()

    def chat_for(self, conversation: Conversation) -> Chat:
        if not self.has_template and self.eos_id is None:
            raise TemplateError(
                f"needs a token to end turns, and {self.name} has none; set data.eos_token"
            )
        is_tool_use = conversation.tools is not None and "tool_use" in self._chats
        name = "tool_use" if is_tool_use else "default"
        return self.picture_chat(name) if has_parts(conversation) else self._chats[name]

    def picture_chat(self, name: str = "default") -> PictureChat:
        """The chat template of this name, for conversations with pictures."""
        if name not in self._picture_chats:
            if (form := self.picture_format) is None:
                raise UserError(f"there is a picture, and {NO_TOWER}")
            if form.token is None or form.token not in self.added_ids:
                raise UserError(
                    f"model.vision.token={form.token} is no added token of {self.name}, as a "
                    "picture's must be; set data.tokenizer to the model's own, or that key to null"
                )
            facts = self._chats[name].source, self._special, self._added, self._options
            self._picture_chats[name] = PictureChat(*facts, form, *self.spell([form.token]))
        return self._picture_chats[name]

    def picture_ids(self) -> list[int]:
        """The id of a picture's tokens, and then those of the markers around them."""
        tokens = self.picture_chat().picture_tokens.tokens
        assert self.picture_format
        ids = (self.picture_format.token, *map(self.added_id, tokens))
        return [index for index in dict.fromkeys(ids) if index is not None]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens, and U+FFFD for broken UTF-8 or an unknown id."""
        runs = groupby(map(int, ids), lambda i: 0 <= i < self.vocab_size and i not in self._garbled)
        return "".join(
            self._encoder.decode(list(run), skip_special_tokens=False)
            if is_decoded
            else "".join(self._garbled.get(index, "\ufffd") for index in run)
            for is_decoded, run in runs
        )

    def spell(self, ids: Iterable[int]) -> list[str]:
        """The token of each id, as the vocabulary writes it."""
        return [self._encoder.id_to_token(int(index)) for index in ids]

    @cached_property
    def token_lengths(self) -> TokenLengths | None:
        """What gives the character offsets of tokens, if this kind of tokenizer allows it."""
        return TokenLengths.of(self._files.spec, self._encoder.get_vocab())

    @cached_property
    def stop_ids(self) -> set[int]:
        """The ids that end generation: those that end a document or an assistant's turn."""
        return {*self.suffix, *map(self._encoder.token_to_id, self._turn_ends)} - {None}

    @cached_property
    def control_ids(self) -> set[int]:
        """The special tokens that are no part of a reply's text, as `<think>` is."""
        return {index for index in self.special_ids if not _TEXT_TAG.search(self.spell([index])[0])}

    @cached_property
    def control_tokens(self) -> SpecialTokens:
        """Those tokens, to find in text."""
        return SpecialTokens(self.spell(self.control_ids))

    def save(
        self, folder: Path, *, built_in: bool = False, tools: bool = False, pictures: bool = False
    ) -> None:
        """Writes files from which transformers and `load_tokenizer` get the same ids.

        With `built_in`, a tokenizer with no chat template is given ours. With `tools` or
        `pictures`, the template is given what it lacks to render them. `data.template_args` become
        its defaults.
        """
        chats = self._chats if self.has_template or built_in or pictures else {}
        # A model with a tower is shown pictures later, even if this run has none.
        pictures |= bool(self.picture_format and self.picture_format.token in self.added_ids)
        defaults = "".join(
            f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
            for name, value in self._options.template_args.items()
        )
        templates = {
            name: defaults
            + (self.picture_chat(name).preamble if pictures else "")
            + (chat.tool_use.template.source if tools else chat.source)
            for name, chat in chats.items()
        }
        self._files.write(folder, self._special, templates)

    @cached_property
    def _turn_ends(self) -> tuple[str, ...]:
        # A broken template is reported when it is used, and must not stop work on plain text.
        with suppress(TemplateError, TemplateLimitError):
            return self._chats["default"].stop_tokens
        return ()

    @cached_property
    def _garbled(self) -> dict[int, str]:
        """The added tokens that a byte-level decoder misreads, such as `<café>`."""
        spec, decode = self._files.spec, partial(self._encoder.decode, skip_special_tokens=False)
        if "ByteLevel" not in json.dumps(spec.get("decoder")):
            return {}
        first = len(spec["model"]["vocab"])
        added = {t["id"]: t["content"] for t in spec["added_tokens"] if t["id"] >= first}
        return {i: text for i, text in added.items() if decode([i]) != text}

    @cached_property
    def _escaping_encoder(self) -> Any:
        return _encoder(escaping_spec(self._files.spec))

    def _sources(self, prefix: list[str]) -> dict[str, str]:
        return {"default": built_in_template("".join(prefix))} | self._files.templates

    def _check_template_args(self) -> None:
        try:
            names = set().union(*(chat.template.names for chat in self._chats.values()))
        except TemplateError as error:
            raise UserError(f"the chat template {error}") from None
        for name in self._options.template_args.keys() - names:
            raise UserError(
                f"data.template_args sets {name:.80}, which the chat template does not take; "
                f"remove it, or {suggest(name, sorted(names)) if names else 'set another template'}"
            )

    def _compile(self) -> None:
        """Completes the spec as transformers would, and settles the special tokens."""
        spec, settings = self._files.spec, self._files.settings
        # These would cut or pad documents, or tokenise them differently each time.
        spec |= {"truncation": None, "padding": None, "added_tokens": spec.get("added_tokens", [])}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self._encoder = _encoder(spec)
        self.prefix, self.suffix = self._added_to_texts()
        usual = [t for t in _USUAL_EOS_TOKENS if self._encoder.token_to_id(t) is not None]
        if self.prefix:
            self._special.setdefault("bos_token", self.spell(self.prefix)[0])
        if ends := self.spell(self.suffix[-1:]) + usual:
            self._special.setdefault("eos_token", ends[0])

        listed = settings.get("added_tokens_decoder", {}).items()
        wanted = {
            t: added_token(i, t)
            for n, t in self._special.items()
            if (i := self._id_of(n)) is not None
        }
        wanted |= {t["content"]: added_token(int(i), t["content"]) | t for i, t in listed}
        known = {token["content"] for token in spec["added_tokens"]}
        if missing := [token for text, token in wanted.items() if text not in known]:
            spec["added_tokens"] += sorted(missing, key=lambda token: token["id"])
            self._encoder = _encoder(spec)

    def _apply_settings(self) -> None:
        """Applies `tokenizer_config.json` to the spec, and makes special tokens match anywhere.

        It replaces the spec's parts, and changes none in place.
        """
        files, spec = self._files, self._files.spec
        added = spec["added_tokens"]
        if "eos_token" not in self._special and (eos := files.model_eos_id()) is not None:
            if token := self._encoder.id_to_token(eos):
                self._special["eos_token"] = token
            if token and all(known["content"] != token for known in added):
                added = [*added, added_token(eos, token)]

        # Under a normalizer that puts a space first, a normalized `</s>` is text after a word.
        def is_missed(token: Json) -> bool:
            is_special = token.get("special") or token["content"] in self._special.values()
            if not (is_special and (token.get("normalized") or token.get("single_word"))):
                return False
            (ids,) = _ids(self._encoder, [f"a{token['content']}a"])
            return self._encoder.token_to_id(token["content"]) not in ids

        anywhere = {"normalized": False, "single_word": False}
        added = [token | anywhere if is_missed(token) else token for token in added]
        if added != spec["added_tokens"]:
            spec["added_tokens"] = added
            self._encoder = _encoder(spec)

        adds_bos, bos = files.settings.get("add_bos_token"), self._id_of("bos_token")
        if isinstance(adds_bos, bool) and bos is not None and adds_bos != (bos in self.prefix):
            self.prefix = [bos, *self.prefix] if adds_bos else [i for i in self.prefix if i != bos]
            ends = (dict(zip(self.spell(i), i, strict=True)) for i in (self.prefix, self.suffix))
            spec["post_processor"] = hf_files.post_processor(*ends)

    def _add(self, tokens: Sequence[str]) -> None:
        """Makes each text an added token. One that the vocabulary has keeps its id."""
        spec, settings, old = self._files.spec, self._files.settings, self._encoder
        known = {token["content"] for token in spec["added_tokens"]}
        first, added = max(old.get_vocab().values(), default=-1) + 1, []
        for text, pieces in zip(tokens, self.encode_batch(tokens), strict=True):
            if (index := old.token_to_id(text)) is None:
                index = first + len(self.new_pieces)
                self.new_pieces[index] = pieces.tolist()
            elif text not in known and (read := old.decode([index])) != text:
                raise UserError(
                    f"data.new_tokens has {text!r:.80}, which is how {self.name} writes its token "
                    f"for {read!r:.80}; take it out"
                )
            self.new_tokens[index] = text
            if text not in known:  # Only EOS is special, so that any decoder shows the others.
                added.append(added_token(index, text) | {"special": text in self._special.values()})
        spec["added_tokens"] = [*spec["added_tokens"], *added]
        if "added_tokens_decoder" in settings:
            listed = {str(t["id"]): {k: v for k, v in t.items() if k != "id"} for t in added}
            settings["added_tokens_decoder"] |= listed
        self._encoder = _encoder(spec)
        # The library numbers added tokens itself, from the count of the others.
        if any(self._encoder.token_to_id(text) != i for i, text in self.new_tokens.items()):
            raise UserError(
                f"{self.name} has gaps among its ids, so a new token would get an old one's; "
                "remove data.new_tokens, or fill the gaps in its tokenizer.json"
            )

    def _added_to_texts(self) -> tuple[list[int], list[int]]:
        """What the tokenizer's own post-processor puts before and after a text."""
        added = self._encoder.encode("").ids
        for word in self._encoder.get_vocab() if added else ():
            plain = self._encoder.encode(word, add_special_tokens=False).ids
            if plain and not set(plain) & set(added):
                before = self._encoder.encode(word).ids.index(plain[0])
                return added[:before], added[before:]
        return added, []

    def _id_of(self, name: str) -> int | None:
        return self._encoder.token_to_id(self._special[name]) if name in self._special else None


class ByteTokenizer(Tokenizer):
    """The `bytes` tokenizer, which encodes much faster with NumPy than with the library."""

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        eos, separator = BYTES_EOS.encode(), SEPARATOR.encode()
        return [
            np.frombuffer(text.encode().replace(eos, b"\xff").replace(separator, b""), np.uint8)
            for text in texts
        ]


def _ids(encoder: Any, texts: Sequence[str]) -> list[np.ndarray]:
    # Before 1.0, the plain method also computes offsets, which we have no use for.
    encode = getattr(encoder, "encode_batch_fast", encoder.encode_batch)
    encodings = encode(texts, add_special_tokens=False)
    # From 1.0, making a list of the ids takes longer than finding them.
    if encodings and hasattr(encodings[0], "ids_dlpack"):
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
    return [np.array(encoding.ids, np.int64) for encoding in encodings]


def _fingerprint(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _encoder(spec: Json) -> Any:
    """The library's tokenizer for a spec. From version 1.0 it is compiled, and of another type."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
