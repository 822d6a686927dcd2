"""Chats with pictures, as transformers and as jaxtrain take them."""

import numpy as np

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.pictures import Placed, with_pictures
from jaxtrain.data.pictures.preprocessing import preprocess
from jaxtrain.data.readers import ReadOptions
from jaxtrain.data.readers.pictures import prompt_with_pictures
from jaxtrain.data.tokenization.pictures import encode_pictured
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from tests.support import vlm

SEEDS = ((1,), (), (0, 1, 2))
"""The pictures of each chat. Two texts follow the last, and templates trim or pad each."""
SEQ_LEN, PATCHES = 256, 128


def processor(folder):
    import transformers

    if not transformers.AutoConfig.from_pretrained(folder).model_type.startswith("qwen"):
        return transformers.AutoProcessor.from_pretrained(folder)

    class WithoutVideo(transformers.Qwen3VLProcessor):
        """The processor of videos needs torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            pass

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pictures = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return WithoutVideo(pictures, tokenizer, chat_template=tokenizer.chat_template)


def their_inputs(folder):
    """Each chat, as the folder's processor gives it to the model."""
    made, found = processor(folder), []
    for seeds in SEEDS:
        messages = vlm.chat(len(seeds))
        pictures = map(vlm.picture, seeds)
        messages[0]["content"] = [
            part | {"image": next(pictures)} if part["type"] == "image" else part
            for part in messages[0]["content"]
        ]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        found.append(made.apply_chat_template(messages, **options))
    return found


def our_batch(config):
    """The chats, packed in one sequence. Each token's target is the one after it."""
    form = config.model.vision.picture_format()
    tokenizer, placed, at = load_tokenizer(config.data, form), [], 0
    tokens, positions = np.zeros((2, 1, SEQ_LEN), np.int32)
    segments = np.full((1, SEQ_LEN), PADDING, np.int32)
    for number, seeds in enumerate(SEEDS):
        pictures = [preprocess(vlm.picture(seed), form) for seed in seeds]
        shown = [*map(vlm.picture, seeds)]
        chat = prompt_with_pictures(vlm.chat(len(seeds)), shown, ReadOptions(picture_refusal=None))
        grids = [each.grid for each in pictures]
        ids, starts = encode_pictured(tokenizer, chat, grids, is_prompt=False)
        if ids[-1] == tokenizer.eos_id:  # We add it where a template ends no turn, as LLaVA's.
            ids.pop()
        placed += [Placed(each, [at + start]) for each, start in zip(pictures, starts, strict=True)]
        own = (0, slice(at, at := at + len(ids)))
        tokens[own], positions[own], segments[own] = ids, range(len(ids)), number
    weights = ((segments != PADDING) & (segments == np.roll(segments, -1))).astype(np.float32)
    batch = TextBatch(tokens, np.roll(tokens, -1), positions, segments, weights)
    return with_pictures(batch, [placed], PATCHES, form)


def assert_same_inputs(config, batch, inputs):
    """The ids are equal, and so are the pixels, which we normalise only on the device."""
    vision, pictures = config.model.vision, batch.extras["pictures"]
    for number, each in enumerate(inputs):
        np.testing.assert_array_equal(batch.tokens[batch.segments == number], each["input_ids"][0])
    theirs = np.concatenate([each["pixel_values"] for each in inputs if "pixel_values" in each])
    patch, merge, side = vision.patch, vision.merge, vision.side
    if vision.tower == "qwen3_vl":
        theirs = theirs.reshape(-1, 3, vision.frames, patch**2)[:, :, 0].swapaxes(1, 2)
    else:
        squares = theirs.reshape(-1, 3, side // merge, merge, patch, side // merge, merge, patch)
        theirs = squares.transpose(0, 2, 5, 3, 6, 4, 7, 1)
    ours = pictures.pixels[pictures.segments != PADDING].reshape(-1, 3)
    normalised = (ours / 255 - vision.mean) / vision.std
    np.testing.assert_allclose(normalised, theirs.reshape(-1, 3), rtol=0, atol=1e-6)
