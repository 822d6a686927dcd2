# Tunes SmolLM2-135M towards the logits of SmolLM2-360M, on your conversations. Give it data.train.
extends: smollm2-sft.yaml
train: {objective: distill}
distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct}
