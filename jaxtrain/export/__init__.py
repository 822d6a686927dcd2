"""Writes a model as a folder that transformers, vLLM or PEFT loads."""
