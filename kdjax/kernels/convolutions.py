"""The students' convolutions. Channels come last, and kernels are as in `flax.linen.Conv`.

Each function takes an `implementation`:

- "xla" is XLA's convolution. A CPU is several times slower at its gradient in a loop or under
  `vmap`, and `vmap` makes it a convolution with a group for each run.
- "products" multiplies shifted slices by the kernel, which `vmap` makes one batched product.
- "native" is C++ for a CPU.
- "auto" is native where it can be, and otherwise XLA's.
"""

import dataclasses
from typing import ClassVar

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kdjax.kernels.native import library, primitives

IMPLEMENTATIONS = ("auto", "native", "products", "xla")
_FEW_CHANNELS = 4


def is_native(implementation: str) -> bool:
    """Whether this choice runs native code for float32, and so suits a CPU's loop and `vmap`."""
    return implementation == "native" or (implementation == "auto" and library.chosen())


def pooled_conv2d(x: Array, kernel: Array, *, implementation: str = "auto") -> Array:
    """An unpadded convolution and then 2×2 max pooling, which drops an odd last row or column.

    Args:
        x: `[N, height, width, channels]`.
        kernel: `[kernel height, kernel width, channels, outputs]`.
    """
    chex.assert_shape(kernel, (None, None, x.shape[3], None))
    return _convolve(x, kernel, implementation, pooled=True)


def conv1d(x: Array, kernel: Array, *, dilation: int = 1, implementation: str = "auto") -> Array:
    """A dilated convolution with "SAME" padding: zeros at both ends, and the odd one last.

    >>> conv1d(jnp.ones((1, 5, 1)), jnp.ones((3, 1, 1)), dilation=2).ravel().tolist()
    [2.0, 2.0, 3.0, 2.0, 2.0]

    Args:
        x: `[N, steps, channels]`.
        kernel: `[taps, channels, outputs]`.
    """
    chex.assert_shape(kernel, (None, x.shape[2], None))
    padding = (len(kernel) - 1) * dilation
    return _convolve(x[:, None], kernel[None], implementation, dilation, padding)[:, 0]


def depthwise_conv1d(
    x: Array, kernel: Array, *, dilation: int = 1, implementation: str = "auto"
) -> Array:
    """As `conv1d`, but each channel has a filter of its own: `kernel` is `[taps, 1, channels]`."""
    chex.assert_shape(kernel, (None, 1, x.shape[2]))
    padding = (len(kernel) - 1) * dilation
    return _convolve(x[:, None], kernel[None], implementation, dilation, padding, True)[:, 0]


def _convolve(
    x: Array,
    kernel: Array,
    implementation: str,
    dilation: int = 1,
    padding: int = 0,
    depthwise: bool = False,
    pooled: bool = False,
) -> Array:
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation is one of {IMPLEMENTATIONS}, not {implementation!r}")
    if dilation < 1:
        raise ValueError(f"dilation must be 1 or more, not {dilation}")
    dtype = jnp.result_type(float, x, kernel)
    x, kernel = jnp.asarray(x, dtype), jnp.asarray(kernel, dtype)
    options = dilation, padding, depthwise, pooled
    convolution = _Convolution(x.shape[1:], kernel.shape, *options, implementation == "products")
    if not is_native(implementation):
        return convolution.plain(kernel, x)
    if obstacle := library.obstacle([x, kernel]):
        if implementation == "native":
            raise ValueError(f"the native convolution {obstacle}; use implementation='xla'")
        return convolution.plain(kernel, x)

    outputs = kernel.shape[-1]
    if extra := -outputs % library.PADDING:
        more_channels = [(0, 0), (0, 0), (0, 0), (0, extra)]
        x, kernel = jnp.pad(x, more_channels) if depthwise else x, jnp.pad(kernel, more_channels)
        convolution = dataclasses.replace(convolution, image=x.shape[1:], kernel=kernel.shape)
    return primitives.call(convolution, kernel.ravel(), x)[..., :outputs]


@dataclasses.dataclass(frozen=True)
class _Convolution:
    """Dilation and padding are along the width. `native/convolution.cc` reads `sizes`."""

    name: ClassVar[str] = "convolution"

    image: tuple[int, ...]
    kernel: tuple[int, ...]
    dilation: int
    padding: int
    depthwise: bool
    pooled: bool
    by_products: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        height, width, _, outputs = self.kernel
        options = self.dilation, self.padding, self.depthwise, self.pooled
        return *self.image, height, width, outputs, *options

    @property
    def output_shape(self) -> tuple[int, ...]:
        height = self.image[0] - self.kernel[0] + 1
        width = self.image[1] + self.padding - (self.kernel[1] - 1) * self.dilation
        window = 2 if self.pooled else 1
        return height // window, width // window, self.kernel[3]

    def plain(self, weights: Array, x: Array) -> Array:
        kernel = weights.reshape(self.kernel)
        convolve = self._in_products if self.by_products else self._in_xla
        if not self.pooled:
            return convolve(x, kernel)
        if x.shape[-1] <= _FEW_CHANNELS:
            return self._pool_patches(x, kernel)
        # The gradient of `nn.max_pool` is a select-and-scatter, which is slow on a CPU.
        height, width, outputs = self.output_shape
        x = x[:, : 2 * height + self.kernel[0] - 1, : 2 * width + self.kernel[1] - 1]
        return convolve(x, kernel).reshape(x.shape[0], height, 2, width, 2, outputs).max((2, 4))

    def _in_xla(self, x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            x,
            kernel,
            window_strides=(1, 1),
            padding=[(0, 0), (self.padding // 2, (self.padding + 1) // 2)],
            rhs_dilation=(1, self.dilation),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1] if self.depthwise else 1,
        )

    def _in_products(self, x: Array, kernel: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (self.padding // 2, (self.padding + 1) // 2), (0, 0)])
        height = x.shape[1] - self.kernel[0] + 1
        width = x.shape[2] - (self.kernel[1] - 1) * self.dilation
        corners = [(i, j * self.dilation) for i, j in np.ndindex(self.kernel[:2])]
        shifted = [x[:, top : top + height, left : left + width] for top, left in corners]
        kernel = kernel.reshape(-1, self.kernel[3])
        if self.depthwise:
            return (jnp.stack(shifted, -2) * kernel[None, None, None]).sum(-2)
        return jnp.dot(jnp.concatenate(shifted, -1), kernel)

    def _pool_patches(self, x: Array, kernel: Array) -> Array:
        """As a matrix product for each corner of the pooling window.

        Convolution routines make poor use of their vectors on the few channels of a raw image.
        """
        height, width, outputs = self.output_shape

        def patches(top: int, left: int) -> Array:
            taps = [(top + i, left + j) for i, j in np.ndindex(self.kernel[:2])]
            return jnp.concatenate([x[:, i::2, j::2][:, :height, :width] for i, j in taps], -1)

        corners = jnp.stack([patches(top, left) for top in (0, 1) for left in (0, 1)])
        a, b, c, d = jnp.dot(corners, kernel.reshape(-1, outputs))
        return _larger(_larger(a, b), _larger(c, d))


def _larger(a: Array, b: Array) -> Array:
    # Its gradient keeps one bit, where that of `jnp.maximum` shares a tie. NaN must still show.
    return jnp.where((a >= b) | jnp.isnan(a), a, b)
