"""Reads and writes a tokenizer's files, in the layout of Hugging Face."""

import json
from dataclasses import dataclass
from pathlib import Path

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import expand, explain_os_errors, write_atomically
from jaxtrain.core.hub import Repository
from jaxtrain.core.object_stores import find_object, is_url
from jaxtrain.core.types import Json

BYTES_EOS = "<|endoftext|>"

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_OTHER_FILES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "added_tokens.json")
_PROCESSOR = "processor_config.json"
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


@dataclass(frozen=True)
class TokenizerFiles:
    name: str
    spec: Json
    """`tokenizer.json`."""
    settings: Json
    """`tokenizer_config.json`."""
    templates: dict[str, str]
    """The chat templates: none, or a `default` and perhaps one for `tool_use`."""
    repository: Repository | None = None

    def special_tokens(self) -> dict[str, str]:
        """The special tokens by the names that chat templates use, such as `bos_token`."""
        extra = self.settings.get("extra_special_tokens")
        named = {f"{role}_token": self.settings.get(f"{role}_token") for role in _ROLES}
        named |= extra if isinstance(extra, dict) else {}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        return {name: text for name, text in texts.items() if text and isinstance(text, str)}

    def model_eos_id(self) -> int | None:
        """The first `eos_token_id` in the config of the model beside these files."""
        for file in ("generation_config.json", "config.json"):
            config = self.repository.read_json(file) if self.repository else None
            found = (config or {}).get("eos_token_id")
            found = found[0] if found and isinstance(found, list) else found
            if isinstance(found, int) and found >= 0:
                return found
        return None

    def write(self, folder: Path, special: dict[str, str], templates: dict[str, str]) -> None:
        dropped = ("chat_template", "auto_map", "special_tokens_map_file", "tokenizer_file")
        settings = {key: value for key, value in self.settings.items() if key not in dropped}
        named = {name: text for name, text in special.items() if name[:-6] in _ROLES}
        # Under a model's own class, transformers 5 ignores parts of tokenizer.json.
        settings |= named | {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        texts = {_TEMPLATE_FILES[name]: source for name, source in templates.items()}
        texts["tokenizer.json"] = json.dumps(self.spec)
        texts["tokenizer_config.json"] = json.dumps(settings, indent=2)
        texts["special_tokens_map.json"] = json.dumps(named, indent=2)
        with explain_os_errors(f"write the tokenizer to {folder}"):
            source = self.repository
            found = (source.find(name, if_cached=True) for name in _OTHER_FILES if source)
            copies = {path.name: path.read_bytes() for path in found if path}
            for name in (*_TEMPLATE_FILES.values(), *copies):
                (folder / name).unlink(missing_ok=True)
            for name, text in texts.items():
                write_atomically(folder / name, text)
            for name, content in copies.items():
                (folder / name).write_bytes(content)


def read(name: str) -> TokenizerFiles:
    """Reads a tokenizer from a `tokenizer.json`, a folder, the URL of either, or a hub name."""
    path, file = Path(place := expand(name)), "tokenizer.json"
    try:
        if is_url(place):
            is_file, folder = bool(find_object(place)), place.rpartition("/")[0].replace("$", "$$")
        else:
            with explain_os_errors(f"read {name:.200}", UserError):
                is_file, folder = path.is_file(), str(path.absolute().parent)
        if not is_file and path.suffix == ".json":
            raise UserError(f"there is no file {name}")
        repository = Repository(folder if is_file else name)
        if (spec := repository.read_json(path.name if is_file else file)) is None:
            raise UserError(f"{name} has no {file}; use bytes, or a model that has one")
        settings = repository.read_json("tokenizer_config.json") or {}
        if "added_tokens_decoder" not in settings:  # Which replaced this file.
            settings |= repository.read_json("special_tokens_map.json") or {}
        return TokenizerFiles(name, spec, settings, _templates(repository, settings), repository)
    except UserError as error:
        raise UserError(f"data.tokenizer: {error}") from None


def read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read the chat template {path}: {error}") from None


def byte_letters() -> list[str]:
    """The byte-level alphabet, which spells the bytes that do not print as letters from 256 on."""
    hidden = [b for b in range(256) if not chr(b).isprintable() or b == ord(" ")]
    return [chr(256 + hidden.index(b) if b in hidden else b) for b in range(256)]


def for_bytes() -> TokenizerFiles:
    """The files of `bytes`: an id is its byte, and 255, which UTF-8 never has, is EOS."""
    letters = byte_letters()[:255]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocab = {token: index for index, token in enumerate([*letters, BYTES_EOS])}
    spec = {
        "version": "1.0",
        "added_tokens": [added_token(255, BYTES_EOS)],
        "normalizer": None,
        "pre_tokenizer": step,
        "post_processor": None,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    return TokenizerFiles("bytes", spec, {"eos_token": BYTES_EOS}, {})


def added_token(index: int, content: str) -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": True, **flags}


def post_processor(prefix: dict[str, int], suffix: dict[str, int]) -> Json:
    """The part of a `tokenizer.json` that puts these tokens before and after each text."""

    def around(text: str, type_id: int) -> list[Json]:
        before, after = (
            [{"SpecialToken": {"id": token, "type_id": type_id}} for token in tokens]
            for tokens in (prefix, suffix)
        )
        return [*before, {"Sequence": {"id": text, "type_id": type_id}}, *after]

    special = {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in (prefix | suffix).items()}
    forms = {"single": around("A", 0), "pair": around("A", 0) + around("B", 1)}
    return {"type": "TemplateProcessing", **forms, "special_tokens": special}


def _templates(repository: Repository, settings: Json) -> dict[str, str]:
    has_one = bool(settings.get("chat_template"))
    paths = {
        name: repository.find(file, if_cached=has_one or name != "default")
        for name, file in _TEMPLATE_FILES.items()
    }
    if paths["default"]:
        return {name: read_template(path) for name, path in paths.items() if path}
    found = None
    # A LLaVA's tokenizer may keep its text model's template, which it was not trained with.
    if not has_one or settings.get("processor_class") == "LlavaProcessor":
        legacy = repository.read_json("chat_template.json", if_cached=has_one)
        found = (legacy or {}).get("chat_template")
        if not found and repository.has(_PROCESSOR, if_cached=True):
            found = (repository.read_json(_PROCESSOR) or {}).get("chat_template")
    found = found or settings.get("chat_template")
    if isinstance(found, list):
        found = {t.get("name"): t.get("template") for t in found if isinstance(t, dict)}
    named: Json = found if isinstance(found, dict) else {"default": found}
    return {name: named[name] for name in _TEMPLATE_FILES if isinstance(named.get(name), str)}
