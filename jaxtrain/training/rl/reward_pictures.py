"""Gives a prompt's pictures to reward functions and environments, in TRL's form.

They travel as JSON, each as its path or its file's bytes, and are decoded only if they are used.
"""

import base64
from pathlib import Path
from typing import Any

from jaxtrain.core.types import Json
from jaxtrain.data.example_types import PICTURE, Message, Problem
from jaxtrain.data.pictures.reference import PictureRef


def picture_files(problem: Problem) -> Json:
    """What `with_images` needs of a problem."""
    files = []
    for picture in problem.pictures:
        assert picture.ref
        source, _, name = picture.ref()
        own = {"bytes": base64.b64encode(source).decode()} if isinstance(source, bytes) else {}
        files.append((own or {"path": str(source)}) | {"name": name, "size": picture.size})
    return {"files": files, "columns": problem.picture_columns, "where": problem.where}


def with_images(values: Json, prompt_key: str, sent: Json) -> Json:
    """A record's prompt and columns, with a PIL image wherever they stand for a picture."""
    from jaxtrain.data.pictures.lazy import LazyPicture  # Pillow is slow to import.

    images: list[Any] = []
    for file in sent["files"]:
        source = base64.b64decode(file["bytes"]) if "bytes" in file else Path(file["path"])
        images.append(LazyPicture(PictureRef(source, sent["where"], file["name"]), *file["size"]))
    filled = {prompt_key: _in_parts(values[prompt_key], images)}
    for name in sent["columns"]:
        own = values[name]
        filled[name] = [images[at] for at in own] if isinstance(own, list) else images[own]
    return values | filled


def _in_parts(prompt: str | list[Message], images: list[Any]) -> str | list[Message]:
    if isinstance(prompt, str):
        return prompt.replace(PICTURE, "<image>")
    unused, turns = iter(images), []
    for turn in prompt:
        parts = turn["content"]
        parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
        content = [p | {"image": next(unused)} if p["type"] == "image" else p for p in parts]
        turns.append(turn | {"content": content})
    return turns
