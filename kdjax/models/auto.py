"""What `model="auto"` trains: a student that suits the rows, and how to train it."""

from collections.abc import Mapping

import numpy as np

from kdjax.models.base import Model
from kdjax.models.cnn import CNN
from kdjax.models.lstm import LSTM
from kdjax.models.tabular import auto_tabular
from kdjax.problem.encoder import Encoder
from kdjax.problem.rows import Rows

#: A model, and defaults for arguments of `sweep`: `learning_rate`, `weight_decay`, `warmup`,
#: `epochs`, `steps` or `batch_size`. The user's own arguments override them.
Choice = tuple[Model, Mapping[str, float]]

_SMALLEST_IMAGE = 10


def choose(encoder: Encoder, rows: Rows, train: np.ndarray) -> Choice:
    """The student for `rows`, judged by those that are trained on, `train`."""
    shape = rows.values.shape[1:]
    if encoder.ragged or encoder.fill or len(shape) == 2:
        return LSTM(), {}
    if len(shape) == 3 and min(shape[:2]) >= _SMALLEST_IMAGE:
        return CNN(), {}
    return auto_tabular(encoder, len(train))
