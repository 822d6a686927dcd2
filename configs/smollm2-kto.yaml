# Tunes adapters on SmolLM2 from replies that are labelled good or bad, or from pairs. Give it data.train.
extends: smollm2-lora.yaml
train: {objective: kto}
kto: {beta: 0.1}
optimizer: {lr: 5e-5}
