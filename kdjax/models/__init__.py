"""Flax students."""

from kdjax.models.base import Model, Outputs
from kdjax.models.cnn import CNN
from kdjax.models.lstm import LSTM
from kdjax.models.mlp import MLP

__all__ = ["CNN", "LSTM", "MLP", "Model", "Outputs"]
