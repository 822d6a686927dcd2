# Joins SigLIP's tower to SmolLM2, and tunes every weight on conversations about pictures.
# Give it data.train, and as run.start_from a run of smollm2-siglip-align.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  vision: {pretrained: google/siglip-base-patch16-224}
train: {objective: sft, epochs: 1, batch_size: 8}
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0, groups: [{match: tower, lr: 2e-5}]}
schedule: {name: cosine}
eval: {every: 100, at_start: true}
checkpoint: {every: 100}
log: {every: 1}
