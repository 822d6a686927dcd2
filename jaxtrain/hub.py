"""The files of a published model: in a folder, or on the Hugging Face hub."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from jaxtrain.errors import UserError
from jaxtrain.files import explain_os_errors, user_path

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", re.ASCII)


class Repository:
    """A folder, or else a hub name such as `owner/model` or `owner/model@revision`."""

    def __init__(self, name: str) -> None:
        self.name = name
        with explain_os_errors(f"read {name:.200}", UserError):
            self._folder = path if (path := user_path(name)).is_dir() else None
            if not self._folder and path.exists():
                raise UserError(f"{name} is a file; name the folder that holds the model")
        self.is_on_hub = not self._folder
        if self._folder:
            self.id, self.revision = str(self._folder.absolute()), None
        elif match := _HUB_NAME.fullmatch(name):
            self.id, self.revision = match.groups()
        else:
            raise UserError(f"there is no folder {name} (from {Path.cwd()})")

    def find(self, file: str) -> Path | None:
        """The file on this host, downloaded if need be, or None if the model has none."""
        try:
            source = self._folder or _listing(self.id, self.revision)
            if isinstance(source, Path):
                return path if (path := source / file).is_file() else None
            from huggingface_hub import hf_hub_download

            is_there = file in source
            return (
                Path(hf_hub_download(self.id, file, revision=self.revision)) if is_there else None
            )
        except Exception as error:  # The client passes on those of its HTTP library too.
            cause = " ".join(str(error).split())
            if self._folder:
                raise UserError(f"cannot read {self.name}: {cause}") from None
            raise UserError(
                f"{self.name} is not a folder, and its {file} cannot be had from the Hugging Face "
                f"hub; check the name, and for a gated model set HF_TOKEN. The cause: {cause:.400}"
            ) from None

    def read_json(self, file: str) -> dict[str, Any] | None:
        """The object in the file, or None if the model has no such file."""
        if (path := self.find(file)) is None:
            return None
        try:
            with explain_os_errors(f"read {path}", UserError):
                value = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} cannot be read as JSON: {error!s:.200}") from None
        if not isinstance(value, dict):
            raise UserError(f"{path} must hold one JSON object")
        return value


@cache
def _listing(name: str, revision: str | None) -> list[str] | Path:
    """The model's files on the hub or, if that is out of reach, the folder of those cached.

    Asking for each file would not do: a mirror's "no such file" looks like a failure.
    """
    from huggingface_hub import model_info, try_to_load_from_cache

    try:
        return [f.rfilename for f in model_info(name, revision=revision, timeout=30).siblings or ()]
    except Exception:
        for file in ("config.json", "tokenizer.json"):
            if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(cached).parent
        raise


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    for key, value in pairs if len(merged) < len(pairs) else ():
        if value != merged[key]:
            raise ValueError(f"{key!r} is set twice")
    return merged
