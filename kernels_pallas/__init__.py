"""Kernels for JAX. Each is one function with a reference, a portable and a GPU back end."""
