"""Multi-token prediction (DeepSeek-AI, 2024, eq. 21 to 25): layers that predict further tokens.

At position `t`, depth `k` joins the state of the depth before to the embedding of token `t + k`,
and predicts token `t + k + 1` with the model's own head. Only training runs these layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.batch import TextBatch, ahead
from jaxtrain.models.block import Block, Stream
from jaxtrain.models.decoder import Decoder, MakeBlock
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.layers.context import Context
from jaxtrain.models.layers.linear import Linear
from jaxtrain.models.layers.moe import MoE
from jaxtrain.models.layers.norm import Norm
from jaxtrain.models.layers.router import Aux, load_metrics
from jaxtrain.models.layers.weights import is_idle, make_idle, named_weights

LOSS = "mtp_loss"
"""The name of the term. An objective that trains these layers gives it a denominator."""
_STREAM = 2**31 - 1
"""Tells the key of these layers' first weights from those that the model's own stream gives."""


class MtpLayer(nnx.Module):
    """One depth: a projection of the two inputs, a block, and the norm before the shared head."""

    def __init__(
        self, block: Block, dim: int, norm: Callable[[int], Norm], std: float, rngs: nnx.Rngs
    ) -> None:
        self.embedding_norm, self.hidden_norm, self.out_norm = norm(dim), norm(dim), norm(dim)
        self.project = Linear((2 * dim, dim), ("embed", None), std, rngs)
        self.block = block

    def join(self, final_norm: Norm, embedded: jax.Array, hidden: jax.Array) -> jax.Array:
        """The block's input, from the state of the depth before and that depth's `final_norm`.

        As in transformers and vLLM, and unlike the paper, the embedding comes first.
        """
        both = self.embedding_norm(embedded), self.hidden_norm(final_norm(hidden))
        return self.project(jnp.concatenate(both, axis=1))


@runtime_checkable
class MtpConfig(Protocol):
    """What a family with these layers adds to its section."""

    @property
    def mtp_layers(self) -> int: ...

    @property
    def mtp_loss(self) -> float: ...

    def mtp_layer(self, rngs: nnx.Rngs) -> MtpLayer: ...


class MtpDecoder(Decoder):
    """A decoder that may have MTP layers. They belong to its head, and so to the last stage."""

    def __init__(
        self,
        config: DecoderConfig,
        blocks: Sequence[MakeBlock],
        norm: Norm,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(config, blocks, norm, rngs, **options)
        assert isinstance(config, MtpConfig)
        # No other weight's first value, nor an adapter's, depends on having these layers.
        own = nnx.Rngs(jax.random.fold_in(rngs.params.key[...], _STREAM))
        self.mtp = nnx.List([config.mtp_layer(own) for _ in range(config.mtp_layers)])
        self.mtp_weight = config.mtp_loss
        if not self.mtp_weight:
            make_idle(self.mtp)

    def head_aux(self, hidden: Stream, batch: TextBatch, context: Context) -> list[Aux]:
        if not (self.mtp_weight and context.is_training):
            return []
        execution, x, norm, aux = context.execution, hidden.x, self.norm, []
        for depth, layer in enumerate(self.mtp, 1):
            later = ahead(batch, depth)
            # The routers then count no position that is too near its document's end.
            segments = execution.context_parallel.split(later.segments)
            mask = replace(context.mask, q_segments=segments, kv_segments=segments, q_ahead=None)
            own = replace(context, mask=mask)
            # A picture's tokens keep their placeholder's embedding: the state has seen the picture.
            embedded = self.embed(later._replace(extras={}), own).x
            stream = Stream(execution.map_chunks(partial(layer.join, norm), embedded, x), {})
            index = self.config.layers + depth - 1
            stream, (routed,) = self.run_blocks([layer.block], stream, own, execution, index)
            x, norm = stream.x, layer.out_norm
            predictions = replace(self.predictions(stream, own), norm=norm)
            total, _ = predictions.cross_entropy(later.targets, later.weights)
            losses = routed.get("losses", {}) | {LOSS: self.mtp_weight / len(self.mtp) * total}
            aux.append(routed | {"losses": losses})
        return aux

    def kept_to_ends(self) -> tuple[set[str], set[str]]:
        first, last = super().kept_to_ends()
        return first - {"embedding"} if self.mtp_weight else first, last | {"mtp"}

    def observe(self, aux: list[Aux]) -> dict[str, jax.Array]:
        own, further = aux[: len(self.blocks)], aux[len(self.blocks) :]
        metrics = super().observe(own)
        if not (routed := [each for each in further if "load" in each]):
            return metrics
        for layer, each in zip(self.mtp, routed, strict=True):
            assert isinstance(layer.block.mlp, MoE)
            layer.block.mlp.router.rebalance(each["load"])
        return load_metrics(aux)

    def matrix_sizes(self) -> dict[str, float]:
        weights, sizes = named_weights(self), super().matrix_sizes()
        if self.mtp_weight:
            sizes["output.table" if self.output else "embedding.table"] *= 1 + len(self.mtp)
        return {name: size for name, size in sizes.items() if not is_idle(weights[name])}


def without_mtp(model: nnx.Module) -> nnx.Module:
    """The model with the same arrays, less any MTP layers, which inference never runs."""
    if isinstance(model, MtpDecoder) and model.mtp:
        model = nnx.clone(model)
        model.mtp, model.mtp_weight = nnx.List(), 0.0
    return model
