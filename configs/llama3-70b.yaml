# Llama 3 70B on 64 H100s. Give it data.train and data.tokenizer.
extends: llama3-8b.yaml
model: {layers: 80, dim: 8192, heads: 64, mlp_dim: 28672}
train: {batch_size: 64, remat: full, scan: true}
optimizer: {lr: 1.5e-4}
