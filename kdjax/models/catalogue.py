"""Models by name."""

import functools

import flax.linen as nn
import jax
import numpy as np

from kdjax.errors import InputError
from kdjax.models.base import Model
from kdjax.models.cnn import CNN
from kdjax.models.custom import Custom
from kdjax.models.lstm import LSTM
from kdjax.models.mlp import MLP
from kdjax.models.resnet import ResNet

MODELS: dict[str, type[Model]] = {"mlp": MLP, "cnn": CNN, "lstm": LSTM, "resnet": ResNet}


def as_model(model: str | nn.Module) -> Model:
    """The model that a name, one of our models or the user's own module stands for."""
    if isinstance(model, Model):
        return model
    if isinstance(model, nn.Module):
        return Custom(model)
    if isinstance(model, str) and model.lower() in MODELS:
        return MODELS[model.lower()]()
    raise InputError(f"Unknown model {model!r}. Use {', '.join(MODELS)} or a Flax module.")


def default_model(row_shape: tuple[int, ...], *, ragged: bool) -> str:
    if ragged or len(row_shape) == 2:
        return "lstm"
    return "cnn" if len(row_shape) == 3 else "mlp"


@functools.lru_cache
def check_reads(model: Model, row_shape: tuple[int, ...], *, ragged: bool) -> None:
    """Refuses rows that `model` cannot take, before any teacher is asked about them."""
    if ragged and not model.reads_lengths:
        raise InputError(
            "The rows differ in length, which only the LSTM, or a module with a `lengths` "
            "argument, can take."
        )
    sizes = {name: getattr(model, name, 1) for name in ("hidden", "layers")}
    for name, size in sizes.items():
        least = 0 if isinstance(model, MLP) and name == "layers" else 1
        if not isinstance(size, int | np.integer) or size < least:
            raise InputError(f"{name} must be a whole number, {least} or more, not {size!r}.")
    if not isinstance(model, Custom):
        rows = jax.ShapeDtypeStruct((1, *row_shape), np.float32)
        jax.eval_shape(lambda x: model.sized(2).init(jax.random.key(0), x), rows)
