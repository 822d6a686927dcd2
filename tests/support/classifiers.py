"""Tiny random reward models, made, saved and run by transformers."""

import copy

from tests.support import published

KIND = "AutoModelForSequenceClassification"


def save(name, folder, **settings):
    import transformers

    kind, own = copy.deepcopy(published.MODELS[name])
    return save_config(transformers.AutoConfig.for_model(kind, **own | settings), folder)


def save_config(config, folder):
    import torch
    import transformers

    config.num_labels = 1
    torch.manual_seed(0)
    model = getattr(transformers, KIND).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return published.load(folder, KIND)


def padded(sequences, padding):
    import torch

    width = max(map(len, sequences))
    ids = [[*each, *[padding] * (width - len(each))] for each in sequences]
    mask = [[int(at < len(each)) for at in range(width)] for each in sequences]
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def scores(model, inputs):
    import torch

    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[:, 0].numpy()
