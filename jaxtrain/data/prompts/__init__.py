"""Prompts with columns: the data of objectives that sample their own completions."""
