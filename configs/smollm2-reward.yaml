# Trains adapters and a score head on SmolLM2 to rank preference pairs. Give it data.train.
extends: smollm2-lora.yaml
train: {objective: reward}
reward: {center_rewards_coefficient: 0.01}
optimizer: {lr: 2e-4}
sample: null
