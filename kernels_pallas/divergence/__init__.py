"""Two models' output projections and the divergence between them, never holding all logits."""

from kernels_pallas.divergence.api import divergence, resolve_backend
from kernels_pallas.divergence.call import Blend, Head, Sums
from kernels_pallas.divergence.reference import of_logits

__all__ = ["Blend", "Head", "Sums", "divergence", "of_logits", "resolve_backend"]
