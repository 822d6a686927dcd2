"""The shape of a config's batch of text, for what needs one and reads no data."""

from jax.sharding import Sharding

from jaxtrain.config import Config
from jaxtrain.config.rl_batches import abstract_rollouts
from jaxtrain.core.batch import TextBatch
from jaxtrain.core.pictures import PICTURES, Pictures


def abstract_text(config: Config, size: int, sharding: Sharding | None = None) -> TextBatch:
    """The shapes of a batch of `size` sequences, with room for `data.patches` in each."""
    length, patches = config.data.seq_len, config.data.patches
    if config.grpo:
        batch = abstract_rollouts(config, size, sharding)
    else:
        batch = TextBatch.abstract(size, length, sharding)
    if not (patches and config.is_decoder and (vision := config.decoder.vision)):
        return batch
    pictures = Pictures.abstract(size, length, patches, vision.picture_format().features, sharding)
    return batch._replace(extras={**batch.extras, PICTURES: pictures})
