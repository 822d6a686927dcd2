"""Models in the Hugging Face format: their `config.json`, and their safetensors."""
