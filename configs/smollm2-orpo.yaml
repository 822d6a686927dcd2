# Tunes adapters on SmolLM2 to imitate each pair's chosen side, and avoid the other. Give it data.train.
extends: smollm2-lora.yaml
train: {objective: orpo}
orpo: {beta: 0.1}
optimizer: {lr: 1e-4}
