"""The same Llama and the same step in transformers and PyTorch."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from jaxtrain.config import Config

_RENAMES = {
    r"^embedding\.table": "model.embed_tokens.weight",
    r"^output\.table": "lm_head.weight",
    r"^norm\.": "model.norm.",
    r"^blocks\.": "model.layers.",
    r"attention_norm": "input_layernorm",
    r"mlp_norm": "post_attention_layernorm",
    r"attention\.(.)\w*": r"self_attn.\1",
    r"\.kernel": "_proj.weight",
    r"\.scale": ".weight",
}


def torch_names(names: Iterable[str]) -> dict[str, str]:
    theirs = {name: name for name in names}
    for pattern, replacement in _RENAMES.items():
        theirs = {ours: re.sub(pattern, replacement, name) for ours, name in theirs.items()}
    return theirs


def torch_model(config: Config, params: Mapping[str, Any] | None = None) -> Any:
    """With our `params`, or else with random weights."""
    shape = config.model
    settings: dict[str, Any] = {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.dim,
        "intermediate_size": shape.mlp_dim,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": config.data.seq_len,
        "rms_norm_eps": shape.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
        "tie_word_embeddings": shape.tie_embeddings,
        "use_cache": False,
        "attn_implementation": "sdpa",
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    for ours, theirs in torch_names(params or {}).items():
        value, parameter = np.array((params or {})[ours]), model.get_parameter(theirs)
        value = value.T if ours.endswith("kernel") else value[: len(parameter)]
        parameter.data.copy_(torch.from_numpy(value))
    return model


def torch_step(config: Config, tokens: np.ndarray) -> tuple[Callable[[], float], str]:
    """A function that takes one step with `torch.compile` and fused AdamW, and what it runs on."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model, ids = torch_model(config), torch.tensor(tokens, dtype=torch.long)
    compiled = torch.compile(model)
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
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    return step, f"torch {torch.__version__}, transformers {transformers.__version__}, {name}"
