# Tunes every weight of Qwen3-VL-8B-Instruct, with its tower, on 8 H100s. Give it data.train.
# A picture takes at most 1,024 tokens.
model: {pretrained: Qwen/Qwen3-VL-8B-Instruct, vision: {max_pixels: 1048576}}
data: {seq_len: 8192}
train: {objective: sft, epochs: 1, batch_size: 8, dtype: bfloat16, remat: selective, scan: true}
optimizer: {name: adamw, lr: 1e-5, weight_decay: 0}
schedule: {name: cosine, warmup_ratio: 0.03}
mesh: {fsdp: -1}
