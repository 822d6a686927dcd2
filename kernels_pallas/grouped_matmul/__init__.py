"""Matmuls over ragged groups of rows, each with a weight of its own, as experts need them."""

from kernels_pallas.grouped_matmul.api import grouped_matmul, grouped_outer, resolve_backend
from kernels_pallas.grouped_matmul.checking import check_backend

__all__ = ["check_backend", "grouped_matmul", "grouped_outer", "resolve_backend"]
