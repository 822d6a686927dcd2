# Tunes adapters on SmolLM2 towards giving each record's `answer`. Give it data.train.
extends: smollm2-lora.yaml
train: {objective: grpo, batch_size: 4, microbatches: 4}
grpo: {rewards: [exact_match], group_size: 8, max_tokens: 64}
optimizer: {lr: 5e-5}
schedule: {name: constant}
eval: {every: 20, max_rows: 128}
checkpoint: {every: 20}
sample: null
