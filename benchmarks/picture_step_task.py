"""What all sides of `benchmarks.picture_step` share. It imports neither framework."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

WORDS = [f"w{number}" for number in range(8192 - 8)]
SPECIAL = ["<unk>", "<user>", "<assistant>", "<end>"]
SPECIAL += ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
"""Their ids follow those of the words."""
RECORDS, LR = 512, 1e-4


def write_records(folder: Path) -> None:
    """Chats of random words on JPEG files of 160 to 480 pixels a side, one or two to a chat.

    A question's first word is the record's number, by which it is known in a packed batch.
    """
    rng, lines = np.random.default_rng(0), []

    def words(least: int, most: int) -> str:
        return " ".join(WORDS[i] for i in rng.integers(len(WORDS), size=rng.integers(least, most)))

    for number in range(RECORDS):
        names = [f"{number}-{at}.jpg" for at in range(1 + (rng.random() < 0.1))]
        for name in names:
            width, height = rng.integers(160, 481, 2)
            blobs = Image.fromarray(rng.integers(224, size=(12, 12, 3), dtype=np.uint8))
            grain = rng.integers(32, size=(height, width, 3), dtype=np.uint8)
            pixels = np.asarray(blobs.resize((width, height))).clip(0, 224) + grain
            Image.fromarray(pixels).save(folder / name, quality=90)
        question = {"type": "text", "text": f"{WORDS[number]} {words(10, 40)}"}
        answer = {"type": "text", "text": words(20, 160)}
        messages = [
            {"role": "user", "content": [*[{"type": "image"}] * len(names), question]},
            {"role": "assistant", "content": [answer]},
        ]
        lines.append(json.dumps({"messages": messages, "images": names}) + "\n")
    (folder / "chats.jsonl").write_text("".join(lines))
