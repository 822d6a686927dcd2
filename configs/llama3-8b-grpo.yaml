# GRPO on every weight of Llama 3.1 8B Instruct, on 8 H100s. Give it data.train: maths problems.
model: {pretrained: meta-llama/Llama-3.1-8B-Instruct}
data: {seq_len: 4096}
train:
  objective: grpo
  epochs: 1
  batch_size: 64
  microbatches: 32
  dtype: bfloat16
  remat: selective
  scan: true
grpo: {rewards: [math], group_size: 8, max_tokens: 3072}
optimizer: {name: adamw, lr: 1e-6, weight_decay: 0}
schedule: {name: constant, warmup_steps: 10}
mesh: {fsdp: -1}
