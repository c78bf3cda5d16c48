"""Flax students."""

from kdjax.models.base import Model, Outputs
from kdjax.models.cnn import CNN
from kdjax.models.conv1d import Conv1D
from kdjax.models.lstm import LSTM
from kdjax.models.mlp import MLP
from kdjax.models.pretrained import load_resnet
from kdjax.models.resnet import ResNet
from kdjax.models.tabular import Tabular

__all__ = ["CNN", "LSTM", "MLP", "Conv1D", "Model", "Outputs", "ResNet", "Tabular", "load_resnet"]
