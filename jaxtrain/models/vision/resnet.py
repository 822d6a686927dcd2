"""A small ResNet (He et al., 2016), made of Flax's own layers."""

from functools import partial
from typing import Literal

import jax
from flax import nnx
from pydantic import Field

from jaxtrain.layers.running import run_blocks
from jaxtrain.models.vision.base import VisionConfig
from jaxtrain.section import Count, Several


class ResNetConfig(VisionConfig):
    family: Literal["resnet"] = "resnet"
    widths: Several[Count] = Field(default=(32, 64), min_length=1)
    """The channels of each stage. Each but the first begins by halving the image."""
    depth: Count = 1
    """Blocks in a stage."""
    stride: Count = 2
    """Of the first convolution."""

    def build(self, rngs: nnx.Rngs) -> "ResNet":
        return ResNet(self, rngs)


class Convolution(nnx.Module):
    """With its batch norm."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.convolution = nnx.Conv(
            inputs, outputs, (size, size), stride, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.convolution(x))


class Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        layer = partial(Convolution, outputs=outputs, rngs=rngs)
        self.first = layer(inputs, size=3, stride=stride)
        self.second = layer(outputs, size=3, stride=1)
        is_same = inputs == outputs and stride == 1
        self.shortcut = nnx.data(None if is_same else layer(inputs, size=1, stride=stride))

    def __call__(self, x: jax.Array) -> jax.Array:
        change = self.second(jax.nn.relu(self.first(x)))
        return jax.nn.relu(change + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    def __init__(self, config: ResNetConfig, rngs: nnx.Rngs) -> None:
        *_, channels, classes = config.sizes()
        self.stem = Convolution(channels, width := config.widths[0], 3, config.stride, rngs)
        self.blocks = nnx.List[Residual]()
        for stage, outputs in enumerate(config.widths):
            for turn in range(config.depth):
                self.blocks.append(Residual(width, outputs, 2 if stage and not turn else 1, rngs))
                width = outputs
        self.output = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """The logits, `[rows, classes]`."""
        x = run_blocks(self.blocks, jax.nn.relu(self.stem(images)))
        return self.output(x.mean(axis=(1, 2))).astype("float32")
