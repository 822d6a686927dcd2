"""The same model and the same step in transformers and PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from jaxtrain.config import Config


def torch_model(config: Config, params: Mapping[str, Any] | None = None) -> Any:
    """With our `params`, or else with random weights."""
    shape = config.decoder
    if reason := shape.why_not_exported():
        raise SystemExit(f"this model has no peer: {reason}")
    settings = shape.hf.write(shape) | {"use_cache": False}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**settings), attn_implementation="sdpa"
    )
    weights = {name: np.array(value) for name, value in (params or {}).items()}
    for tensor in shape.hf.tensors(shape, weights):
        model.get_parameter(tensor.name).data.copy_(torch.from_numpy(tensor.join(weights)))
    return model


def torch_step(
    config: Config, tokens: np.ndarray, updates: bool = True
) -> tuple[Callable[[], float], str]:
    """A function that takes one step with `torch.compile` and fused AdamW, and what it runs on.

    Experts run as transformers runs them by default, uncompiled.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model, ids = torch_model(config), torch.tensor(tokens, dtype=torch.long)
    compiled = model if config.moe else torch.compile(model)
    optimizer = torch.optim.AdamW(
        model.parameters(),
        config.optimizer.lr,
        betas=(0.9, 0.95),
        weight_decay=config.optimizer.weight_decay,
        fused=True,
    )

    def step() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=config.train.dtype == "bfloat16"):
            loss = compiled(input_ids=ids, labels=ids).loss
        loss.backward()
        if updates:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    return step, f"torch {torch.__version__}, transformers {transformers.__version__}, {name}"
