# Tunes adapters on SmolLM2 towards the chosen side of each preference pair. Give it data.train.
extends: smollm2-lora.yaml
train: {objective: dpo}
dpo: {beta: 0.1}
optimizer: {lr: 5e-5}
