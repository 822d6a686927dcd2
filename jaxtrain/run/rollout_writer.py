"""The generation engine as a run's sampler, whose tokens are trained on."""

from functools import partial

from flax import nnx

from jaxtrain.config.backends import paged_attention_backend
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.generation.engine import Engine
from jaxtrain.models.generation.rollouts import RolloutMode
from jaxtrain.models.generation.sampling import RolloutSampler
from jaxtrain.models.generation.uncached import UncachedEngine
from jaxtrain.run.text_generation import Writer, free_memory


class RolloutWriter(Writer):
    """A writer whose `replies` have the log-probs and entropies of what they were drawn from."""

    def _build_engine(self, module: nnx.Module) -> Engine | UncachedEngine:
        mesh, config = self._mesh, self._config
        if not isinstance(module, Decoder):
            return UncachedEngine(module, mesh, config.data.seq_len, RolloutSampler)
        return Engine(
            module,
            mesh,
            config.train.dtype,
            partial(free_memory, mesh),
            choose_backend=paged_attention_backend,
            rollouts=RolloutMode(config.train.sequences, config.data.seq_len),
        )
