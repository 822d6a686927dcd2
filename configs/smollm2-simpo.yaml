# Tunes adapters on SmolLM2 towards each pair's chosen side, with no reference. Give it data.train.
extends: smollm2-lora.yaml
train: {objective: simpo}
simpo: {beta: 2.0, gamma: 0.5}
optimizer: {lr: 5e-5}
