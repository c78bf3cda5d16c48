"""A PyTorch module as a function of NumPy rows."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kdjax.errors import InputError


def predictor(module: Any) -> Callable[[Any], np.ndarray]:
    torch: Any = sys.modules.get("torch")  # whoever has a module has imported it
    if torch is None or not isinstance(module, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {type(module).__name__}.")

    def as_tensor(rows: Any) -> Any:
        weights = itertools.chain(module.parameters(), module.buffers())
        like = next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))
        if isinstance(rows, torch.Tensor):
            keeps_integers = True
        else:
            rows = torch.from_numpy(_copy(rows))
            tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
            keeps_integers = any(isinstance(part, tables) for part in module.modules())
        cast = rows.is_floating_point() or not keeps_integers
        return rows.to(like.device, like.dtype if cast else None)

    def predict(rows: Any) -> np.ndarray:
        with _evaluating(module), torch.no_grad():
            if isinstance(rows, Mapping):
                answer = module(**{name: as_tensor(value) for name, value in rows.items()})
            else:
                answer = module(*map(as_tensor, rows if isinstance(rows, tuple) else [rows]))
        if isinstance(answer, Mapping):
            answer = answer.get("logits", answer)
        elif isinstance(answer, tuple | list):
            answer = answer[0]
        if not isinstance(answer, torch.Tensor):
            raise InputError(f"The module must return a tensor, not {type(answer).__name__}.")
        return answer.detach().cpu().double().numpy()  # NumPy has no bfloat16

    return predict


def _copy(rows: Any) -> np.ndarray:
    """A copy, since a module may work in place and the student reads the same rows."""
    try:
        values = np.array(rows, order="C")
        return np.array(values.tolist(), float) if values.dtype == object else values
    except ValueError:
        raise InputError(
            "The rows are no array of numbers: pad or encode with preprocess=."
        ) from None


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    # Part by part, since `module.train()` would also wake the layers that the user had frozen.
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
