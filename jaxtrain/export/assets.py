"""What an export has beside the weights: the tokenizer, the generation config and the like."""

import json
import shutil
import tempfile
from dataclasses import fields
from pathlib import Path

from jaxtrain.core.files import explain_os_errors
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.export.held import HeldModel
from jaxtrain.export.padding import settle_padding
from jaxtrain.export.source import Source
from jaxtrain.models.hf.multimodal import PROCESSOR_FILES
from jaxtrain.models.hf.packaging import PACKAGING
from jaxtrain.models.peft.weights import open_weights
from jaxtrain.models.pretrained_weights import PretrainedWeights
from jaxtrain.run import assets
from jaxtrain.run.load_model import SavedModel
from jaxtrain.training.objectives.registry import compares_replies
from jaxtrain.training.state import Params

_EVALUATED_WITH = ("seq_len", "pack", "overlong")
_TOKENIZER_CLASS = '''from transformers import PreTrainedTokenizerFast


class AsSavedTokenizer(PreTrainedTokenizerFast):
    """Follows tokenizer.json, whatever the model's type."""
'''


def hold(saved: SavedModel, weights: Params) -> HeldModel:
    """The model with these weights, and with all else that its export needs read into memory."""
    files = {}
    if saved.config.is_decoder:
        model, lora = saved.config.decoder, saved.config.lora
        published = None if saved.run else open_weights(model, lora, weights)
        with explain_os_errors(f"read {saved.name}"), tempfile.TemporaryDirectory() as folder:
            _write_assets(saved, published, Path(folder))
            paths = filter(Path.is_file, Path(folder).rglob("*"))
            files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    same = {field.name: getattr(saved, field.name) for field in fields(SavedModel)}
    origin = saved.run.read_origin() if saved.run else None
    return HeldModel(**same, weights=weights, files=files, origin=origin)


def copy_assets(source: Source, folder: Path) -> dict:
    """Writes the tokenizer and the generation config, and returns what `config.json` carries."""
    if isinstance(source.saved, HeldModel):
        for name, content in source.saved.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    else:
        _write_assets(source.saved, source.published, folder)
    if source.model.hf.forced_pretokenizer and (folder / "tokenizer.json").exists():
        _keep_tokenizer(folder, source.model.hf.forced_pretokenizer)
    unwanted = () if source.packaging.wrapper else PROCESSOR_FILES
    for name in (PACKAGING, assets.TOWER_ORIGIN, *unwanted):
        (folder / name).unlink(missing_ok=True)
    carried = json.loads((folder / assets.CONFIG).read_bytes())
    (folder / assets.CONFIG).unlink()
    if source.model.head:
        carried["pad_token_id"] = settle_padding(source.model, folder)
        (folder / assets.GENERATION).unlink(missing_ok=True)
    return dict(carried)


def _write_assets(saved: SavedModel, published: PretrainedWeights | None, folder: Path) -> None:
    if saved.run:
        shutil.copytree(saved.run.assets, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    else:
        assert published is not None
        data = saved.config.data
        if tokenizer := load_tokenizer(data) if data.tokenizer else None:
            tokenizer.save(folder)
        assets.write_settings(folder, saved.config, tokenizer, published)
    _write_training(saved, folder)


def _write_training(saved: SavedModel, folder: Path) -> None:
    """Records which step this is, and what `jaxtrain eval` needs to score it as the run did."""
    if saved.stored:
        config = saved.config
        facts = {
            "step": saved.stored.checkpoint.label.progress.step,
            "objective": config.train.text_objective,
            "data": {key: getattr(config.data, key) for key in _EVALUATED_WITH},
        }
        if compares_replies(name := config.train.objective):
            facts["settings"] = getattr(config, name).model_dump()
        assets.write_json(folder / assets.TRAINING, facts)
    elif path := saved.assets.find(assets.TRAINING, if_cached=True):
        shutil.copyfile(path, folder / assets.TRAINING)


def _keep_tokenizer(folder: Path, splitting: str) -> None:
    """Stops `AutoTokenizer` from rebuilding another tokenizer as Qwen's.

    It goes by the model's type, unless the folder names a class. It needs no `trust_remote_code`.
    """
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    is_split_alike = json.dumps(splitting)[1:-1] in json.dumps(spec.get("pre_tokenizer"))
    is_plain = not any(spec["model"].get(key) for key in ("ignore_merges", "byte_fallback"))
    if is_split_alike and is_plain and spec.get("normalizer") == {"type": "NFC"}:
        return
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_as_saved.AsSavedTokenizer"]}
    assets.write_json(folder / "tokenizer_config.json", settings)
    (folder / "tokenization_as_saved.py").write_text(_TOKENIZER_CLASS)
