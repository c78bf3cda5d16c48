"""A small convolutional network."""

from typing import ClassVar

import flax.linen as nn
from jax import Array

from kdjax.errors import InputError
from kdjax.models.base import Model, Outputs


class CNN(Model):
    """A 3×3 convolution, 2×2 max pooling and ReLU for each of `channels`, then a linear layer.

    Takes `[N, height, width]` or `[N, height, width, channels]`.
    """

    channels: tuple[int, ...] = (32, 64)
    outputs: int | None = None

    default_learning_rate: ClassVar[float] = 2e-3

    @nn.nowrap
    def has_feature_axis(self, row_shape: tuple[int, ...]) -> bool:
        return len(row_shape) == 3

    @nn.compact
    def __call__(self, x: Array, lengths: Array | None = None, *, train: bool = False) -> Outputs:
        smallest = 3 * 2 ** len(self.channels) - 2
        if x.ndim not in (3, 4) or min(x.shape[1:3]) < smallest:
            raise InputError(
                f"This CNN takes images of at least {smallest}×{smallest} pixels, but a row has "
                f"shape {x.shape[1:]}. Reshape the rows, use fewer layers, or use model 'mlp'."
            )
        x = x[..., None] if x.ndim == 3 else x
        for layer, channels in enumerate(self.channels):
            x = nn.Conv(channels, (3, 3), padding="VALID", name=f"conv{layer}")(x)
            x = nn.relu(_max_pool(x))
        return self.head(x.reshape(x.shape[0], -1))


def _max_pool(x: Array) -> Array:
    # The gradient of `nn.max_pool` is a select-and-scatter, which is slow on a CPU.
    rows, height, width = x.shape[0], x.shape[1] // 2, x.shape[2] // 2
    x = x[:, : 2 * height, : 2 * width]
    return x.reshape(rows, height, 2, width, 2, x.shape[-1]).max((2, 4))
