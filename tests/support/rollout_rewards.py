"""A reward for the tests' runs. It imports little, since each run starts a process for it."""

import json
from pathlib import Path


def low_ids(prompts, completion_ids, notes, **_):
    with Path(notes).open("a") as file:
        print(json.dumps([*zip(prompts, completion_ids, strict=True)]), file=file)
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


def sees_pictures(prompts, completion_ids, images, notes, **_):
    """Notes the first pixel of each picture, as the prompt's parts and as the column have it."""
    parts = [[p["image"] for p in turns[0]["content"] if "image" in p] for turns in prompts]
    seen = [[[each.getpixel((0, 0)) for each in own] for own in both] for both in (parts, images)]
    with Path(notes).open("a") as file:
        print(json.dumps(seen), file=file)
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
