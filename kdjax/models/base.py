"""What the engine asks of a model."""

from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
from jax import Array

from kdjax.errors import InputError


class Outputs(NamedTuple):
    """A model's logits, and the features that its last layer read."""

    logits: Array
    features: Array


class Model(nn.Module):
    """A student: `model(x, lengths=None, *, train=False) -> Outputs`, on scaled rows.

    Each subclass has a field `outputs`, the number of logits, which `fit` and `sweep` fill in.
    """

    default_learning_rate: ClassVar[float] = 1e-3
    reads_lengths: ClassVar[bool] = False

    @nn.nowrap
    def has_feature_axis(self, row_shape: tuple[int, ...]) -> bool:
        """Whether a row's last axis holds features or channels, rather than steps or pixels."""
        return True

    @nn.nowrap
    def loops_on_cpu(self, row_shape: tuple[int, ...]) -> bool:
        """Whether a CPU trains it well in a compiled loop and under `vmap`.

        XLA's own convolutions do not: their gradient is several times slower in either.
        """
        return True

    @nn.nowrap
    def portable(self) -> Self:
        """The same function of the same weights, with no custom kernel.

        This is the form that is exported, and that the compiler can divide among devices.
        """
        return self

    @nn.nowrap
    def sized(self, outputs: int) -> Self:
        """This model with `outputs` logits."""
        return self.clone(outputs=outputs)

    @nn.nowrap
    def head(self, features: Array) -> Outputs:
        """The last, linear layer."""
        outputs = getattr(self, "outputs", None)
        if outputs is None:
            raise InputError(f"Give {type(self).__name__} its number of `outputs`.")
        return Outputs(nn.Dense(outputs, name="head")(features), features)
