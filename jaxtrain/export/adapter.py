"""LoRA's adapters alone, as PEFT stores them."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.object_stores import is_url
from jaxtrain.core.types import Json
from jaxtrain.export.assets import copy_assets
from jaxtrain.export.files import cast, check_destination, new_folder, save_tensors
from jaxtrain.export.held import HeldModel
from jaxtrain.export.processor import settle_processor
from jaxtrain.export.source import Source
from jaxtrain.export.updates import Update
from jaxtrain.models.hf.classifier import CLASSIFIERS, SCORE_TENSOR
from jaxtrain.models.hf.multimodal import module_prefix, nested_name
from jaxtrain.models.hf.provenance import has_weights
from jaxtrain.models.hf.tensor import Tensor
from jaxtrain.models.hf.towers import module_name
from jaxtrain.models.layers.score_head import SCORE
from jaxtrain.models.lora import PATCHES, LoraConfig
from jaxtrain.models.peft.adapter import (
    MAGNITUDE,
    PREFIX,
    ROWS,
    factor_names,
    layer_of,
    peft_shapes,
)
from jaxtrain.models.peft.config import CONFIG, WEIGHTS
from jaxtrain.models.peft.limits import MERGE, STAGED, why_no_adapter
from jaxtrain.models.peft.towers import is_of_projector, projector_module, sees_pictures
from jaxtrain.models.pretrained import overridden_keys
from jaxtrain.models.pretrained_tower import PREPROCESSING
from jaxtrain.run import assets
from jaxtrain.run.load_model import SavedModel, is_only_for_training

_EMBEDDING = "embedding.table"
_FREE_KEYS = ("vocab_size", *(f"vision.{key}" for key in PREPROCESSING))
"""The keys of `model` that the adapter's own tables and processor's files carry."""


def export_adapter(saved: SavedModel, out: str, dtype: str | None) -> str:
    """Writes the adapters as a PEFT folder, and returns their dtype, by default float32."""
    check_destination(out, CONFIG)
    source, lora = Source(saved), saved.config.lora
    if lora is None or not saved.run:
        raise UserError(f"{saved.name} is no run that was trained with lora; leave out --adapter")
    base, dtype = _base(source), dtype or "float32"
    modules, tensors, rows = _modules(source, lora, base)
    for module, (tensor, layer, update) in modules.items():
        names = (f"{module}.{name}" for name in (*factor_names(layer), MAGNITUDE))
        inputs = tensor.shape[1:] if layer == PATCHES else update.a.shape[:1]
        shapes = peft_shapes(inputs, *update.b.shape[::-1])
        found = zip(names, (update.a.T, update.b.T, update.magnitude), shapes, strict=True)
        tensors |= {name: x.reshape(shape) for name, x, shape in found if x is not None}
    whole = _saved_projector(source, base)
    tensors |= {module_name(each.name): each.join(source.base([each])) for each in whole}
    to_save = [*dict.fromkeys(projector_module(each.name) for each in whole)]
    to_save += ["score"] if source.model.head else []
    ranks = {re.escape(module): len(each.b) for module, (*_, each) in modules.items()}
    scales = {re.escape(module): each.scale for module, (*_, each) in modules.items()}
    alphas = {key: round(scales[key] * lora.divisor(rank), 12) for key, rank in ranks.items()}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if source.model.head else "CAUSAL_LM",
        "base_model_name_or_path": base["name"],
        "revision": base["commit"],
        "target_modules": [*modules],
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "rank_pattern": {key: rank for key, rank in ranks.items() if rank != lora.rank},
        "alpha_pattern": {key: alpha for key, alpha in alphas.items() if alpha != lora.alpha},
        "fan_in_fan_out": not source.model.hf.is_transposed,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "inference_mode": True,
    }
    # Written only where they are used, since an older PEFT does not know them.
    is_tied = source.model.has_tied_head and "embedding" in source.adapters
    newer = {"use_rslora": lora.rslora, "use_dora": lora.dora, "ensure_weight_tying": is_tied}
    settings |= {k: v for k, v in (newer | {"trainable_token_indices": rows}).items() if v}
    settings |= {"modules_to_save": to_save} if to_save else {}
    with new_folder(out, last=CONFIG) as folder:
        copy_assets(source, folder)
        settle_processor(source, folder)
        save_tensors(folder / WEIGHTS, {PREFIX + k: cast(k, v, dtype) for k, v in tensors.items()})
        assets.write_json(folder / CONFIG, settings)
    return dtype


def _modules(
    source: Source, lora: LoraConfig, base: Json
) -> tuple[dict[str, tuple[Tensor, str, Update]], dict[str, np.ndarray], dict[str, list[int]]]:
    """PEFT's adapted modules with our layers, its tensors of tables, and the ids of their rows."""
    updates, tokens = source.updates(source.tensors), [*(lora.tokens or ())]
    tables = {tensor.parts[0] for tensor in source.tensors if tensor.is_table}
    changes, modules, tensors, rows = source.token_changes(tables), {}, {}, {}
    # The base lacks the rows that an adapter on a table adds to, or has other tables altogether.
    replaced = _replaced(base) - {SCORE_TENSOR, *_projector_names(source)}
    has_tables = replaced or (source.saved.config.data.new_token_ids and tables & updates.keys())
    for tensor in source.tensors:
        module, name = tensor.name.removesuffix(".weight"), tensor.parts[0]
        module = module_name(module) if sees_pictures(tensor) else _peft_name(source, module)
        wrapper = ".base_layer" if name in updates else ""
        if name in changes:
            table = source.base([tensor])[name]
            if name in updates:
                updates[name] = updates[name].with_rows(table, tokens, changes[name])
            else:
                rows[module], wrapper = tokens, ".token_adapter.base_layer"
                tensors[f"{module}.{ROWS}"] = table[tokens] + changes[name]
        if name == SCORE or (has_tables and name in tables):
            tensors[f"{module}{wrapper}.weight"] = source.base([tensor])[name]
        if any(part in updates for part in tensor.parts):
            modules[module] = tensor, layer_of(name), _fused(source, tensor, updates)
    if source.model.has_tied_head and _EMBEDDING in updates:
        head = _peft_name(source, source.model.hf.modules["output"])
        embedding = next(each for each in source.tensors if each.parts[0] == _EMBEDDING)
        modules[head] = embedding, "output", updates[_EMBEDDING].on_tied_head()
    return modules, tensors, rows


def _saved_projector(source: Source, base: Json) -> list[Tensor]:
    """The projector's tensors, if any of them is no longer the base's."""
    own = [*filter(is_of_projector, source.tensors)]
    is_trained = any(name in source.shapes.params for each in own for name in each.parts)
    return own if is_trained or _replaced(base) & _projector_names(source) else []


def _projector_names(source: Source) -> set[str]:
    return {module_name(each.name) for each in source.tensors if is_of_projector(each)}


def _replaced(origin: Json) -> set[str]:
    """The base's tensors that `lora.init` had others for."""
    return {*origin.get("lora_init", {}).get("replaced", ())}


def _peft_name(source: Source, module: str) -> str:
    """A module's name in the model that transformers makes of the base."""
    module, kind = source.model.hf.module_name(module), source.base_type
    return nested_name(module, module_prefix(kind)) if kind else module


def _fused(source: Source, tensor: Tensor, updates: dict[str, Update]) -> Update:
    """One update for a tensor, with the ranks of its fused parts side by side."""
    found = {part: updates[part] for part in tensor.parts if part in updates}
    first, widths = next(iter(found.values())), dict(zip(tensor.parts, tensor.widths, strict=True))
    if len(widths) == 1:
        return first
    rows = []
    for part, each in found.items():
        b = each.b * np.float32(each.scale / first.scale)
        rows.append(
            tensor.fuse([b if p == part else np.zeros((len(b), n)) for p, n in widths.items()])
        )
    fused = replace(first, a=np.hstack([each.a for each in found.values()]), b=np.vstack(rows))
    if first.magnitude is None:
        return fused
    norms = {
        k: np.linalg.norm(w.astype(np.float32), axis=0) for k, w in source.base([tensor]).items()
    }
    norms |= {part: np.asarray(each.magnitude) for part, each in found.items()}
    return replace(fused, magnitude=tensor.fuse([norms[part] for part in tensor.parts]))


def _base(source: Source) -> Json:
    """The base model's name and commit. Refuses a run that changed more than its adapters."""
    model, advice = source.model, MERGE
    if model.pretrained is None:
        raise UserError(f"{source.saved.name} has no model.pretrained to adapt; {advice}")
    if reason := why_no_adapter(model, source.shapes.weights, source.shapes.params):
        raise UserError(reason)
    if model.head and (kind := source.base_type) and kind not in CLASSIFIERS:
        raise UserError(f"transformers has no sequence classifier for the base's {kind}; {advice}")
    saved = source.saved
    assert saved.run is not None
    origin = saved.origin if isinstance(saved, HeldModel) else saved.run.read_origin()
    if origin is None:
        raise UserError(f"{saved.run.origin} is missing, so the base is not known; {advice}")
    if STAGED in origin:
        raise UserError(f"{origin[STAGED]} has trained weights of the base too; {advice}")
    name = "@".join(filter(None, (origin["name"], origin["commit"])))
    is_there = is_url(name) or Path(name).is_dir()
    if not origin["commit"] and not (is_there and has_weights(Repository(name), origin)):
        raise UserError(f"{name} no longer has the weights that were adapted; {advice}")
    tables = {each.name for each in source.tensors if each.is_table}
    tables |= {f"{model.hf.modules['output']}.weight", SCORE_TENSOR, *_projector_names(source)}
    if replaced := sorted(_replaced(origin) - tables):
        raise UserError(f"{replaced[0]} came from lora.init, and not from {name}; {advice}")
    if getattr(model, "bias_rate", 0) and source.shapes.buffers:
        raise UserError(f"the routers' biases moved too, which an adapter cannot hold; {advice}")
    for key in overridden_keys(model, name):
        if key not in _FREE_KEYS and not is_only_for_training(key):
            raise UserError(f"model.{key} differs from that of {model.pretrained}; {advice}")
    return dict(origin)
