# Tunes adapters on SmolLM2's linear layers, and leaves its weights frozen. Give it data.train.
extends: smollm2-sft.yaml
lora: {rank: 16, alpha: 32}
optimizer: {lr: 5e-4}
