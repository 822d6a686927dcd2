"""The generation engine as a run's sampler, whose tokens are trained on."""

from collections.abc import Collection

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.config.backends import paged_attention_backend
from jaxtrain.config.sampler import rollout_engine
from jaxtrain.core.allocator import release_free_memory
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.generation.engine import Engine
from jaxtrain.models.generation.sampling import RolloutSampler
from jaxtrain.models.generation.uncached import UncachedEngine
from jaxtrain.parallel.hosts import gather
from jaxtrain.parallel.offload import fullest_device_bytes
from jaxtrain.planner.present import device_limit, host_memory
from jaxtrain.run.text_generation import Writer
from jaxtrain.training.state import TrainState

_WORTH_RELEASING = 2**30
"""In bytes. Memory that is handed back costs page faults in the next step."""


class RolloutWriter(Writer):
    """A writer whose `replies` have the log-probs and entropies of what they were drawn from.

    Their bits follow from the weights, and from the requests since the last `update`.

    Args:
      shapes: those of the training state, which stays on the devices meanwhile.
      beside: the bytes of whatever else stays on each device.
    """

    def __init__(
        self,
        module: nnx.Module,
        mesh: Mesh,
        config: Config,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
        shapes: TrainState | None = None,
        beside: int = 0,
    ) -> None:
        super().__init__(module, mesh, config, tokenizer, stop_ids)
        self._held = fullest_device_bytes(shapes) + beside

    def release(self) -> None:
        super().release()
        # On a CPU, sampling has cut up the memory that the last step freed. The next step's one
        # large buffer would not fit there, and the process would come to hold both.
        release_free_memory(least=_WORTH_RELEASING)

    def _build_engine(self, module: nnx.Module) -> Engine | UncachedEngine:
        mesh, config = self._mesh, self._config
        if not isinstance(module, Decoder):
            return UncachedEngine(module, mesh, config.data.seq_len, RolloutSampler)
        memory = min(gather(_device_bytes())) - self._held
        if mesh.shape["pipeline"] > 1:  # The module is a copy of the stages' weights.
            memory -= fullest_device_bytes(nnx.state(module))
        engine = rollout_engine(module, mesh, config, memory, paged_attention_backend)
        engine.update(module)
        return engine


def _device_bytes() -> int:
    """The memory of each device, whether it is in use or not. A CPU's leaves swap out."""
    share = host_memory() // jax.local_device_count()
    return share if jax.default_backend() == "cpu" else device_limit() or share
