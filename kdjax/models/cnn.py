"""A small convolutional network."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from kdjax.errors import InputError
from kdjax.models.base import Model, Outputs

_FEW_CHANNELS = 4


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
            x = nn.relu(_PooledConv(channels, name=f"conv{layer}")(x))
        return self.head(x.reshape(x.shape[0], -1))


class _PooledConv(nn.Module):
    """`nn.Conv` and `nn.max_pool`, with the same parameters, arranged to be quick in a sweep."""

    channels: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (3, 3, x.shape[-1], self.channels)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.channels,), jnp.float32)
        pool = _pool_patches if x.shape[-1] <= _FEW_CHANNELS else _pool_convolution
        return pool(x.astype(kernel.dtype), kernel) + bias.reshape(1, 1, 1, -1)


def _pool_convolution(x: Array, kernel: Array) -> Array:
    # The gradient of `nn.max_pool` is a select-and-scatter, which is slow on a CPU.
    height, width = (x.shape[1] - 2) // 2, (x.shape[2] - 2) // 2
    x = x[:, : 2 * height + 2, : 2 * width + 2]
    x = lax.conv_general_dilated(
        x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return x.reshape(x.shape[0], height, 2, width, 2, -1).max((2, 4))


def _pool_patches(x: Array, kernel: Array) -> Array:
    """As a matrix product for each corner of the pooling window.

    Convolution routines make poor use of their vectors on the few channels of a raw image.
    """
    height, width = (x.shape[1] - 2) // 2, (x.shape[2] - 2) // 2

    def patches(top: int, left: int) -> Array:
        taps = [(top + i, left + j) for i in range(3) for j in range(3)]
        return jnp.concatenate([x[:, i::2, j::2][:, :height, :width] for i, j in taps], -1)

    corners = jnp.stack([patches(top, left) for top in (0, 1) for left in (0, 1)])
    a, b, c, d = jnp.dot(corners, kernel.reshape(-1, kernel.shape[-1]))
    return _larger(_larger(a, b), _larger(c, d))


def _larger(a: Array, b: Array) -> Array:
    # Its gradient keeps one bit, where that of `jnp.maximum` shares a tie. NaN must still show.
    return jnp.where((a >= b) | jnp.isnan(a), a, b)
