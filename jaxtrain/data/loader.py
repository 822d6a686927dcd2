"""Brings batches to the devices ahead of the step that needs them."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxtrain.data.order import Source

_AHEAD = 2


def load_batches(
    source: Source, examples: range, batch_size: int, sharding: jax.sharding.Sharding
) -> Iterator[tuple[int, Any]]:
    """Yields each batch of `examples`, after the index at which the next one starts.

    A process reads only the rows that its own devices hold.
    """
    shards = sharding.addressable_devices_indices_map((batch_size,)).values()
    own = np.unique([np.arange(batch_size)[shard] for shard in shards])

    def to_devices(rows: np.ndarray) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            return rows[np.searchsorted(own, np.arange(batch_size)[index[0]])]

        return jax.make_array_from_callback((batch_size, *rows.shape[1:]), sharding, shard)

    def load(start: int) -> tuple[int, Any]:
        return min(start + batch_size, examples.stop), jax.tree.map(to_devices, source(start + own))

    with ThreadPoolExecutor(1) as pool:
        ahead: deque[Future] = deque()
        for start in examples[::batch_size]:
            ahead.append(pool.submit(load, start))
            if len(ahead) > _AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
