"""One HTML page that shows and compares runs. Nothing here imports JAX."""
