"""A family's mapping to and from the Hugging Face format, which serves import and export alike."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtrain.core.patterns import TEXT, layers_in, of_any_layer, part_of
from jaxtrain.core.types import Json, PyTree
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.hf.classifier import SCORE_TENSOR, classifier_keys
from jaxtrain.models.hf.settings import Only, Setting, Unsupported
from jaxtrain.models.hf.tensor import LEAVES, Tensor
from jaxtrain.models.hf.towers import tower_tensors
from jaxtrain.models.layers.score_head import SCORE
from jaxtrain.models.lora import is_adapter
from jaxtrain.models.sizes import MAX_LAYERS

_UNREAD_KEYS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "sep_token_id",
    "unk_token_id",
    "router_aux_loss_coef",
    "chunk_size",
    "residual_in_fp32",
)
COPIED_KEYS = (*_UNREAD_KEYS, "use_bidirectional_attention")
"""Keys of `config.json` that an export copies from the base model, unless it has its own."""

# These record where a file came from, or steer inference, or heads other than the language model's.
_INERT = re.compile(
    r"_.*|.*_version|(torch_)?dtype|use_cache|cache_implementation|pretraining_tp|is_llama_config"
    r"|transformers\.js_config|unsloth_.*|gradient_checkpointing|task_specific_params|is_decoder"
    r"|id2label|label2id|problem_type|summary_.*|classifier_dropout|return_dict|tokenizer_class"
    r"|output_(attentions|hidden_states|past)|name_or_path|max_sequence_length"
    r"|do_sample|temperature|top_[kp]|max_length|repetition_penalty|" + "|".join(_UNREAD_KEYS)
)


STACKED_EXPERTS = {
    "blocks.*.mlp.experts.gate.kernel": "model.layers.*.mlp.experts.gate_up_proj",
    "blocks.*.mlp.experts.up.kernel": "model.layers.*.mlp.experts.gate_up_proj",
    "blocks.*.mlp.experts.down.kernel": "model.layers.*.mlp.experts.down_proj",
}
"""A layer's experts in two tensors, as transformers 5 holds them."""


@dataclass(frozen=True)
class Layout:
    """How a tensor is arranged, where that is not the usual way. The functions take the config."""

    groups: Callable[[Any], int] | None = None
    """How often its fused parts are interleaved: each part's width, if element by element."""
    is_transposed: bool | None = None
    """Overrides the mapping's, and holds for a weight that is no `kernel` too."""
    rows: Callable[[Any], int] | None = None
    """The rows of a `table`, if they are not the vocabulary's."""


@dataclass(frozen=True)
class Mapping:
    model_type: str
    architecture: str
    settings: tuple[Setting, ...]
    """The translations of `config.json`, in the order in which they are read."""
    modules: dict[str, str]
    """Our module paths to theirs, with `*` for a layer's index and `#` for an expert's.

    Modules that map to one name are fused, in this order. A single weight may be named in full,
    as experts are whose stack is one tensor. In their names, `+` is an index that counts on from
    the model's last layer.
    """
    inert: tuple[str, ...] = ()
    """Further keys of `config.json` that do not affect the computation."""
    is_transposed: bool = True
    """Whether their kernels are `[outputs, inputs]`."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    """By the last parts of their name for a module or a tensor, such as "self_attn.q_proj"."""
    has_experts_either_way: bool = False
    """Whether a stack of experts may also be stored transposed, which only its shape shows."""
    linear_modules: dict[str, str] = field(default_factory=dict)
    """Entries that come before `modules` in the layers with linear attention."""
    alternatives: dict[str, str] = field(default_factory=dict)
    """Entries like those of `modules`, for weights that some files store under other names."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Parts of the files' names that transformers' modules, and so adapters, spell otherwise."""
    unused: Callable[[Any], str] = lambda config: ""
    """A regular expression for tensors that may be stored with no use. An export keeps them."""
    copies: Callable[[Any], dict[str, str]] = lambda config: {}
    """Tensors that repeat another, by both names of theirs. They are written, and never read."""
    applies: Callable[[Json], bool] = lambda theirs: True
    """Whether a `config.json` is this family's, where several share a `model_type`."""
    claims: Callable[[Json], bool] = lambda theirs: False
    """Whether a `config.json` of another family's `model_type` is really this one's."""
    forced_pretokenizer: str | None = None
    """Part of the pattern by which transformers splits text, whatever `tokenizer.json` says."""
    multimodal_type: str | None = None
    """The `model_type` of a model whose `text_config` is one of these."""

    def module_name(self, name: str) -> str:
        """A name from the files, as transformers' modules spell it."""
        for stored, held in self.renamed.items():
            name = name.replace(stored, held)
        return name

    def read(self, theirs: Json, ignored: Sequence[str]) -> Json:
        """Our `model` section. Raises `Unsupported` for any setting that would have no effect."""
        theirs = {key: value for key, value in theirs.items() if key not in ignored}
        for name in theirs.pop("architectures", None) or ():
            # A model saved without its head has the same tensors, if that head is tied.
            if name != self.architecture and not name.endswith("Model"):
                raise Unsupported(f"architectures has {name!s:.80}, and not {self.architecture}")
        ours: Json = {}
        for setting in (Only("is_causal", True), *self.settings):
            setting.read(theirs, ours)
            # Later settings make lists of the layers, before the section can be validated.
            if isinstance(layers := ours.get("layers"), int) and layers > MAX_LAYERS:
                raise Unsupported(f"it has {layers:,} layers, and the limit is {MAX_LAYERS:,}")
        for key, value in theirs.items():
            if value and key not in ("model_type", *self.inert) and not _INERT.fullmatch(key):
                raise Unsupported(
                    f"{key}={value!r:.80} is not supported; if it has no bearing on the model, "
                    f"pass over it with model.ignore={key}"
                )
        return ours

    def write(self, config: DecoderConfig) -> Json:
        """Their `config.json`. Raises `Unsupported` if their architecture cannot express it."""
        tree: Json = {"architectures": [self.architecture], "model_type": self.model_type}
        for setting in self.settings:
            tree |= setting.write(config)
        return tree | classifier_keys(self.model_type) if config.head else tree

    def tensors(
        self, config: DecoderConfig, shapes: dict[str, PyTree], stored: Collection[str] = ()
    ) -> list[Tensor]:
        """The Hugging Face tensors for these weights, of those that are stored.

        A weight goes by its name in `alternatives` if that is among the `stored` names. The tower's
        and the projector's come last, if the config has them, and are prefixed as `stored` are.
        """
        seeing = {}
        found: dict[str, list[tuple[int, list[int], str]]] = {}
        for name in shapes:
            if name == SCORE or not is_stored(name):
                continue
            if part_of(name) != TEXT:
                seeing[name] = shapes[name]
                continue
            at = layers_in(name)
            is_linear = name.startswith("blocks.") and config.linear_attention_at(at[0])
            tables = (self.linear_modules, self.modules) if is_linear else (self.modules,)
            entries = (_entry(table, name, config) for table in tables)
            if not (entry := next(filter(None, entries), None)):
                raise KeyError(f"the mapping of {self.model_type} needs {of_any_layer(name)}")
            other = _entry(self.alternatives, name, config)
            order, theirs = other if other and other[1].replace("#", "0") in stored else entry
            found.setdefault(theirs, []).append((order, at, name))
        tensors = [
            self._tensor(config, theirs, {name: shapes[name].shape for *_, name in sorted(named)})
            for theirs, named in sorted(found.items(), key=lambda item: (min(item[1])[1], item[0]))
        ]
        score = Tensor(SCORE_TENSOR, (1, config.dim), (SCORE,), (config.dim,), False, 1, False)
        tensors += [score] if SCORE in shapes else []
        return tensors + (tower_tensors(config.vision, seeing, stored) if config.vision else [])

    def _tensor(self, config: DecoderConfig, name: str, parts: dict[str, Sequence[int]]) -> Tensor:
        first, (*inputs, _) = next(iter(parts.items()))
        endings = (each for key, each in self.layouts.items() if f".{key}." in f".{name}.")
        layout = next(endings, Layout())
        if first.endswith(".table"):
            usual = config.max_positions if first == "positions.table" else config.vocab_size
            inputs[0] = layout.rows(config) if layout.rows else usual or 0
        widths = tuple(shape[-1] for shape in parts.values())
        shape, is_stack = (*inputs, sum(widths)), ".experts." in first and bool(inputs)
        if (is_transposed := layout.is_transposed) is None:
            is_transposed = self.is_transposed and first.endswith(".kernel")
        if is_transposed := is_transposed and len(shape) > 1 + is_stack:
            shape = (*shape[:is_stack], *shape[is_stack:][::-1])
        groups = layout.groups(config) if layout.groups else 1
        return Tensor(name, shape, (*parts,), widths, is_transposed, groups, is_stack)


def is_stored(weight: str) -> bool:
    """Whether a whole model's files hold this weight: not an adapter's, nor an amax history."""
    return not (is_adapter(weight) or weight.endswith(".scale_history"))


def _entry(modules: dict[str, str], name: str, config: DecoderConfig) -> tuple[int, str] | None:
    """The place in `modules` of a weight's entry, and their name for it, if it has one."""
    module, _, leaf = (key := of_any_layer(name)).rpartition(".")
    if key in modules:
        theirs = modules[key]
    elif module in modules and leaf in LEAVES:
        key, theirs = module, f"{modules[module]}.{LEAVES[leaf]}"
    else:
        return None
    at = iter(layers_in(name))
    theirs = re.sub(
        r"[*+]", lambda m: str(next(at) + (config.layers if m[0] == "+" else 0)), theirs
    )
    return [*modules].index(key), theirs
