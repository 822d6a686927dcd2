"""transformers' side of `benchmarks.picture_step`: `FOLDER FAMILY` or `FOLDER ROWS`.

Given a family, it writes a random model. Given the rows of a batch, it trains that on the records
that `steps.json` lists, all of which it has decoded and tokenised before the first step.
"""

import json
import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from benchmarks.picture_step_task import LR, SPECIAL, WORDS
from benchmarks.turns import Turns

Tensors = dict[str, torch.Tensor]
IDS = {text: at for at, text in enumerate([*WORDS, *SPECIAL])}
IMAGE, IGNORED = "<|image_pad|>", -100
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
TEXT = {"num_hidden_layers": 4, "hidden_size": 384, "intermediate_size": 1024, "head_dim": 64}
TEXT |= {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": len(IDS)}
TOWER = {"hidden_size": 256, "intermediate_size": 1024, "patch_size": 16}


def qwen3_vl() -> tuple[Any, Any, str]:
    """The model's config, its image processor, and what its template writes for a picture."""
    rope = {"rope_theta": 1e4, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    tower = {"depth": 4, "num_heads": 4, "out_hidden_size": 384, "deepstack_visual_indexes": [1]}
    config = transformers.Qwen3VLConfig(
        text_config=TEXT | {"rope_parameters": rope | {"rope_type": "default"}},
        vision_config=TOWER | tower,
        image_token_id=IDS[IMAGE],
        video_token_id=IDS["<|video_pad|>"],
        vision_start_token_id=IDS["<|vision_start|>"],
        vision_end_token_id=IDS["<|vision_end|>"],
    )
    size = {"shortest_edge": 64**2, "longest_edge": 512**2}
    pixels = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16)
    return config, pixels, f"<|vision_start|>{IMAGE}<|vision_end|>"


def llava() -> tuple[Any, Any, str]:
    tower = {"num_hidden_layers": 4, "num_attention_heads": 4, "image_size": 224}
    config = transformers.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=TOWER | tower | {"model_type": "clip_vision_model"},
        image_token_index=IDS[IMAGE],
        image_seq_length=14**2,
        vision_feature_layer=-1,  # With any earlier one, transformers would run layers in vain.
    )
    return config, transformers.CLIPImageProcessorPil(), IMAGE


FAMILIES = {"qwen3_vl": qwen3_vl, "llava": llava}


def write_model(folder: Path, family: str) -> None:
    config, pixels, placeholder = FAMILIES[family]()
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    pixels.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(IDS, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    template = TEMPLATE.replace("PICTURE", placeholder)
    own = {"tokenizer_object": words, "eos_token": "<end>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(**own).save_pretrained(folder)


def example(record: dict, folder: Path, tokenizer: Any, pixels: Any) -> Tensors:
    """What the family's processor gives, which would need torchvision, and the labels."""
    pictures = [Image.open(folder / name) for name in record["images"]]
    found = dict(pixels(pictures, return_tensors="pt"))
    grids = found.get("image_grid_thw")
    counts = iter([14**2] * len(pictures) if grids is None else (grids.prod(1) // 4).tolist())
    plain = tokenizer.apply_chat_template(record["messages"], return_dict=False)
    ids = torch.tensor([i for i in plain for _ in range(next(counts) if i == IDS[IMAGE] else 1)])
    is_reply = torch.arange(len(ids)) >= (ids == IDS["<assistant>"]).nonzero()[0]
    labels = torch.where(is_reply[:-1], ids[1:], IGNORED)
    return found | {"input_ids": ids[:-1], "labels": labels}


def collated(examples: list[Tensors]) -> Tensors:
    """Padded on the right, so that causal attention needs no mask."""
    batch = {key: [each[key] for each in examples] for key in examples[0]}
    ids, labels = batch.pop("input_ids"), batch.pop("labels")
    joined = {key: torch.cat(each) for key, each in batch.items()}
    joined["input_ids"] = pad_sequence(ids, batch_first=True)
    if "image_grid_thw" in joined:
        joined["mm_token_type_ids"] = (joined["input_ids"] == IDS[IMAGE]).int()
    padded = pad_sequence(labels, batch_first=True, padding_value=IGNORED)
    (kept,) = (padded != IGNORED).any(0).nonzero(as_tuple=True)
    return joined | {"logits_to_keep": kept, "labels": padded[:, kept]}


def train(folder: Path, rows: int) -> None:
    """Takes each step's examples in order of length, so many at a time."""
    turns, options = Turns(), {"attn_implementation": "sdpa", "dtype": torch.float32}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    pixels = FAMILIES[model.config.model_type]()[1]
    records = [*map(json.loads, (folder / "chats.jsonl").read_text().splitlines())]
    steps = []
    for numbers in json.loads((folder / "steps.json").read_text()):
        own = [example(records[number], folder, tokenizer, pixels) for number in numbers]
        own.sort(key=lambda each: len(each["input_ids"]))
        steps.append([collated(own[at : at + rows]) for at in range(0, len(own), rows)])
    optimizer = torch.optim.AdamW(model.parameters(), LR, (0.9, 0.95), weight_decay=0, fused=True)
    model.train()
    for batches in steps:
        labels = [batch.pop("labels").ravel() for batch in batches]
        targets, total = sum((each != IGNORED).sum() for each in labels), 0.0
        turns.begin()
        for batch, own_labels in zip(batches, labels, strict=True):
            logits = model(**batch, use_cache=False).logits.flatten(0, 1)
            (loss := cross_entropy(logits, own_labels, reduction="sum") / targets).backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turns.end(
            on=f"torch {torch.__version__}, transformers {transformers.__version__}", loss=total
        )


if __name__ == "__main__":
    path, way = Path(sys.argv[1]), sys.argv[2]
    if way in FAMILIES:
        write_model(path / "model", way)
    else:
        train(path, int(way))
