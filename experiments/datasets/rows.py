"""What the loaders of plain labelled sets return."""

from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Inputs, and an integer class for each."""

    x: np.ndarray
    y: np.ndarray
