"""Supervises the processes of one host. Nothing here imports JAX."""
