# A small vision-language model learns from scratch to answer questions on 28 × 28 pictures.
# benchmarks/fashion_questions.py gives it its data.
model:
  {family: qwen3_vl, layers: 2, dim: 64, heads: 4, kv_heads: 2, mlp_dim: 128,
   vision: {layers: 2, dim: 96, heads: 4, mlp_dim: 192, patch: 7, image_size: 28, min_pixels: 784}}
data: {tokenizer: bytes}
train: {objective: sft, epochs: 1.5, batch_size: 16}
optimizer: {name: muon, lr: 3e-3, weight_decay: 0.05}
schedule: {name: linear, warmup_ratio: 0.03}
eval: {every: 500}
checkpoint: {every: 1000}
log: {every: 100}
