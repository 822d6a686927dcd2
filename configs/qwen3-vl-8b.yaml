# Qwen3-VL-8B with its vision tower, from scratch on 8 H100s. Give it data.train and data.tokenizer.
model:
  family: qwen3_vl
  layers: 36
  dim: 4096
  heads: 32
  kv_heads: 8
  head_dim: 128
  mlp_dim: 12288
  vocab_size: 151936
  rope_theta: 5000000
  norm_eps: 1e-6
  vision:
    tower: qwen3_vl
    layers: 27
    dim: 1152
    heads: 16
    mlp_dim: 4304
    image_size: 768
    deepstack_layers: [8, 16, 24]
    max_pixels: 1048576
data: {seq_len: 8192, patches: 21888}
train: {objective: sft, steps: 100000, batch_size: 8, dtype: bfloat16, remat: selective, scan: true}
optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.1}
schedule: {name: cosine, warmup_ratio: 0.02}
mesh: {fsdp: -1}
