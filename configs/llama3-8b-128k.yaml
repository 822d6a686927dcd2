# Llama 3 8B on 8 H100s that share a row of 131,072 tokens. Give it data.train and data.tokenizer.
extends: llama3-8b
data: {seq_len: 131072}
train: {batch_size: 1, scan: true}
mesh: {context: 8}
