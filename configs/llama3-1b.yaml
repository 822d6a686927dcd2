# The shape of Llama 3.2 1B, on one H100. Give it data.train and data.tokenizer.
extends: llama3-8b.yaml
model: {layers: 16, dim: 2048, mlp_dim: 8192, tie_embeddings: true}
data: {seq_len: 4096}
train: {batch_size: 8, microbatches: 1, remat: selective}
optimizer: {lr: 6e-4}
