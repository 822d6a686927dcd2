"""Reward models as transformers has them: sequence classifiers with one label."""

from jaxtrain.core.types import Json
from jaxtrain.models.hf.settings import Unsupported

SCORE_TENSOR = "score.weight"
_SUFFIX = "ForSequenceClassification"
CLASSIFIERS = {
    "deepseek_v3": "DeepseekV3",
    "gemma2": "Gemma2",
    "gemma3": "Gemma3",
    "gemma3_text": "Gemma3Text",
    "glm4": "Glm4",
    "gpt2": "GPT2",
    "gpt_neox": "GPTNeoX",
    "gpt_oss": "GptOss",
    "llama": "Llama",
    "ministral": "Ministral",
    "ministral3": "Ministral3",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "olmo2": "Olmo2",
    "olmo3": "Olmo3",
    "phi3": "Phi3",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_text": "Qwen3_5Text",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next",
    "smollm3": "SmolLM3",
}
"""For each `model_type` that has a sequence classifier, how the name of its class begins."""


def pop_classifier(theirs: Json) -> bool:
    """Whether a `config.json` is a reward model's, whose own keys are then taken out of it.

    Raises `Unsupported` for any other sequence classifier.
    """
    names, kind = theirs.get("architectures") or (), theirs.get("model_type")
    if not (name := next((each for each in names if str(each).endswith(_SUFFIX)), None)):
        return False
    if kind not in CLASSIFIERS:
        raise Unsupported(
            f"{name:.80} is not supported. A reward model is a decoder, and no encoder such as "
            f"BERT or DeBERTa; its model_type is one of {', '.join(CLASSIFIERS)}"
        )
    if name != (own := CLASSIFIERS[kind] + _SUFFIX):
        raise Unsupported(f"architectures has {name:.80}, and not {own}")
    count = theirs.pop("num_labels", 2)  # That is transformers' default.
    if (count := len(theirs.get("id2label") or ()) or count) != 1:
        raise Unsupported(
            f"it is a classifier with {count!r:.80} labels, and a reward model has one; name a "
            "model with num_labels=1, or a causal language model to give a new head to"
        )
    del theirs["architectures"]
    return True


def classifier_keys(model_type: str) -> Json:
    """The keys that make a `config.json` a reward model's."""
    if model_type not in CLASSIFIERS:
        raise Unsupported("a reward model's head, since it has no sequence classifier")
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {"architectures": [CLASSIFIERS[model_type] + _SUFFIX], **labels}
