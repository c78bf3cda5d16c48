"""Says how two descriptions of a sweep differ."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

#: Names and their values, in JSON's types.
Identity = dict[str, Any]
#: Marks a value that stands for data, and would tell the user nothing.
DIGEST = "sha256"
#: Marks numbers that were computed, and so round differently elsewhere.
MEASURED = "measured"

_MOST_SHOWN = 3


class Places(NamedTuple):
    """Why an earlier sweep is no part of this one, or else the number here of each of its runs.

    A run has None if this sweep holds out rows that it trained on.
    """

    difference: str
    runs: Sequence[int | None]


class Sweep(Protocol):
    """What a checkpoint asks of the sweep that opens it."""

    runs: int

    def identity(self) -> Identity: ...

    def asks_as(self, earlier: Identity) -> bool: ...

    def places(self, earlier: Identity) -> Places: ...


def differences(theirs: Identity, ours: Identity) -> str:
    """Empty if there are none. A name that only one has, as from another release, is none.

    >>> differences({"seeds": [0, 1], "metric": "auroc"}, {"seeds": [0], "fill": None})
    'seeds is [0, 1] there and 0 here'
    """
    names = [name for name in ours if name in theirs and not _same(theirs[name], ours[name])]
    return "; ".join(_sentence(name, theirs[name], ours[name]) for name in names[:_MOST_SHOWN])


def _same(a: Any, b: Any) -> bool:
    if all(isinstance(value, dict) and MEASURED in value for value in (a, b)):
        a, b = (np.array(value[MEASURED], float) for value in (a, b))
        return a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=0, equal_nan=True)
    return bool(a == b)


def _sentence(name: str, there: Any, here: Any) -> str:
    if any(isinstance(value, dict) for value in (there, here)) or _shown(there) == _shown(here):
        return f"there is a change in {name}"
    return f"{name} is {_shown(there)} there and {_shown(here)} here"


def _shown(value: Any) -> str:
    values = value if isinstance(value, list) else [value]
    texts = list(dict.fromkeys(json.dumps(item, ensure_ascii=False) for item in values))
    text = texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"
    return textwrap.shorten(text, 80, placeholder=" ...")
