"""The output projection and the softmax cross-entropy together, never holding all logits."""

from kernels_pallas.cross_entropy.api import cross_entropy, token_losses

__all__ = ["cross_entropy", "token_losses"]
