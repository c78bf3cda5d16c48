"""A model with its weights, ready to predict."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from kdjax.models import Model, Outputs
from kdjax.rows import Scaling

_VALUES_A_CALL = 2**18
_MOST_ROWS_A_CALL = 1024


class Trained(NamedTuple):
    """What a stage leaves: its model, the model's variables and the stage's own parameters."""

    model: Model
    variables: Any
    scaling: Scaling
    extra: Any = None

    def __call__(self, x: np.ndarray, lengths: np.ndarray | None = None) -> Outputs:
        """Logits and features of unscaled rows, on the host."""
        size = rows_a_call(x.shape)
        variables, parts = jax.device_put(self.variables), []
        for start in range(0, len(x), size):
            # Every call has one shape, so the last is filled up with repeats.
            index = np.minimum(np.arange(start, start + size), len(x) - 1)
            batch = (x[index], None if lengths is None else lengths[index])
            parts.append(jax.device_get(predict(self.model, variables, self.scaling, *batch)))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(x)], *parts)


def rows_a_call(shape: tuple[int, ...]) -> int:
    """A power of two, so that inputs of many lengths share few compilations."""
    most = min(shape[0], _MOST_ROWS_A_CALL, _VALUES_A_CALL // int(np.prod(shape[1:])))
    return 1 << (max(most, 8) - 1).bit_length()


@functools.partial(jax.jit, static_argnums=0)
def predict(model: Model, variables: Any, scaling: Scaling, x: Any, lengths: Any) -> Any:
    # A GPU's default TF32 would make a student's answers depend on where it is loaded.
    with jax.default_matmul_precision("highest"):
        outputs: Any = model.apply(variables, scaling(x), lengths)
    return outputs._replace(logits=outputs.logits.astype(np.float32))
