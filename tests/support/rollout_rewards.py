"""A reward for the tests' runs. It imports little, since each run starts a process for it."""

import json
from pathlib import Path


def low_ids(prompts, completion_ids, notes, **_):
    with Path(notes).open("a") as file:
        print(json.dumps([*zip(prompts, completion_ids, strict=True)]), file=file)
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
