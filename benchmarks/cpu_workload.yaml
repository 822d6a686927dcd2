# The step that is timed on CPUs.
model: {family: llama, layers: 4, dim: 256, heads: 8, kv_heads: 4, mlp_dim: 704, vocab_size: 8192}
data: {seq_len: 256}
train: {steps: 1000, batch_size: 8, dtype: float32}
optimizer: {name: adamw, lr: 3e-4}
schedule: {name: constant}
