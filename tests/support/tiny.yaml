model: {layers: 2, dim: 32, heads: 4, kv_heads: 2, mlp_dim: 48, vocab_size: 37, init_std: 0.1}
data: {seq_len: 16}
train: {steps: 20, batch_size: 8}
optimizer: {lr: 1e-2}
checkpoint: {slow_seconds: 300}
schedule: {warmup_steps: 2}
