"""Trains a small vision-language model to answer questions on Fashion-MNIST's pictures.

It writes the records, trains `fashion-questions` on them, and has the model generate an answer
for each picture of the test set. Then it asks again with the pictures shuffled, which must leave
no more than chance. The last 2,000 training pictures are held out, for tuning.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

import jaxtrain
from benchmarks.report import report
from jaxtrain.core.types import Json
from jaxtrain.data.readers.idx import labels_beside, read_idx

HELD_OUT, GOAL = 2000, 0.85
NAMES = ("top", "jeans", "knit", "dress", "coat", "sandal", "shirt", "runner", "bag", "boot")
WORDINGS = {
    "name": ("What is this?", "Name it.", "Which item?", "It shows a"),
    "number": ("Its class?", "Give its digit.", "Which label?", "What number?"),
}
"""Each kind of question has ten answers, and no answer serves both."""


def write_records(path: Path, pictures: np.ndarray, labels: np.ndarray) -> list[Json]:
    """Writes a PNG file and a chat for each picture, and gives the chats."""
    (folder := path.with_suffix("")).mkdir()
    rng, records = np.random.default_rng(len(labels)), []
    for at, (pixels, label) in enumerate(zip(pictures, labels, strict=True)):
        Image.fromarray(pixels).save(folder / f"{at}.png", compress_level=1)
        kind = [*WORDINGS][rng.integers(len(WORDINGS))]
        question = {"type": "text", "text": str(rng.choice(WORDINGS[kind]))}
        asked = {"role": "user", "content": [{"type": "image"}, question]}
        answer = {"role": "assistant", "content": NAMES[label] if kind == "name" else str(label)}
        records.append({"messages": [asked, answer], "images": [f"{folder.name}/{at}.png"]})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def write_splits(source: Path, folder: Path) -> None:
    def read(name: str) -> tuple[np.ndarray, np.ndarray]:
        path = source / f"{name}-images-idx3-ubyte.gz"
        return read_idx(path), read_idx(labels_beside(path))

    pictures, labels = read("train")
    write_records(folder / "train.jsonl", pictures[:-HELD_OUT], labels[:-HELD_OUT])
    write_records(folder / "valid.jsonl", pictures[-HELD_OUT:], labels[-HELD_OUT:])
    write_records(folder / "test.jsonl", *read("t10k"))


def accuracies(model: jaxtrain.LoadedModel, path: Path, is_shuffled: bool) -> dict[str, float]:
    """The share of generated answers that are exactly right, in all and by kind of question."""
    records = [*map(json.loads, path.read_text().splitlines())]
    pictures = [str(path.parent / record["images"][0]) for record in records]
    if is_shuffled:
        np.random.default_rng(0).shuffle(pictures)
    prompts = [
        {"messages": record["messages"][:1], "images": [picture]}
        for record, picture in zip(records, pictures, strict=True)
    ]
    answers = [record["messages"][1]["content"] for record in records]
    replies = model.generate(prompts, max_tokens=8, chat=True)
    assert isinstance(replies, list)
    is_right = np.array([reply.text for reply in replies]) == answers
    is_name = np.isin(answers, NAMES)
    # With no picture, the best that can be done is each kind's commonest answer.
    blind = sum(max(Counter(np.array(answers)[own]).values()) for own in (is_name, ~is_name))
    shares = {"accuracy": is_right, "names": is_right[is_name], "numbers": is_right[~is_name]}
    return {key: fmean(each) for key, each in shares.items()} | {"chance": blind / len(answers)}


def main() -> int:
    began = time.perf_counter(), time.process_time()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--records", type=Path, help="a folder in which to keep the records")
    parser.add_argument("--split", choices=("test", "valid"), default="test")
    args = parser.parse_intermixed_args()

    def spent() -> dict[str, float]:
        now = time.perf_counter(), time.process_time()
        return {"seconds": now[0] - began[0], "cpu_seconds": now[1] - began[1]}

    jaxtrain.start_process()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (args.records or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        if not (folder / "test.jsonl").exists():
            write_splits(args.source, folder)
        report(done="records", **spent())
        data = [f"data.train={folder}/train.jsonl", f"data.eval={folder}/valid.jsonl"]
        own = [*data, f"run.dir={scratch}/run", *args.overrides]
        result = jaxtrain.train("fashion-questions", own)
        report(done="training", steps=result.config.train.steps, **spent())
        found = {}
        for pictures in ("own", "shuffled"):
            path = folder / f"{args.split}.jsonl"
            found[pictures] = accuracies(result.model, path, pictures == "shuffled")
            report(split=args.split, pictures=pictures, **found[pictures], **spent())
    is_blind = found["shuffled"]["accuracy"] < found["shuffled"]["chance"] + 0.02
    return int(not (found["own"]["accuracy"] >= GOAL and is_blind))


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        sys.exit(main())
