"""One stage of one run as named arrays, which any device or host can take up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from kdjax.errors import InputError

Arrays = dict[str, np.ndarray]
#: Arrays that hold at least "stage", "run" and "finished".
Snapshot = Arrays
#: A stage's number and a run's.
Key = tuple[int, int]


def key_of(snapshot: Snapshot) -> Key:
    return int(snapshot["stage"]), int(snapshot["run"])


def pack(snapshots: Iterable[Snapshot]) -> Arrays:
    """Stacks snapshots of one form, since each array has a cost to store or send."""
    forms = defaultdict(list)
    for snapshot in snapshots:
        forms[tuple((name, x.shape, x.dtype) for name, x in snapshot.items())].append(snapshot)
    return {
        f"{number}/{name}": np.stack([snapshot[name] for snapshot in alike])
        for number, alike in enumerate(forms.values())
        for name in alike[0]
    }


def unpack(packed: Arrays) -> Iterator[Snapshot]:
    forms: dict[str, Arrays] = defaultdict(dict)
    for name, array in packed.items():
        number, _, name = name.partition("/")
        forms[number][name] = array
    for stacked in forms.values():
        yield from unstack(stacked, len(stacked["run"]))


def unstack(stacked: Arrays, count: int) -> Iterator[Snapshot]:
    return ({name: x[row, ...] for name, x in stacked.items()} for row in range(count))


def flatten(tree: Any) -> Arrays:
    """A copy of `tree` on the host, by the paths of its leaves."""
    leaves = jax.tree.leaves_with_path(jax.device_get(jax.tree.map(_without_keys, tree)))
    return {_name(path): np.array(leaf) for path, leaf in leaves}


def unflatten(like: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """A tree in the form of `like`, from what `flatten` gave."""

    def restore(path: Any, leaf: Any) -> Any:
        if _is_key(leaf):
            data: Any = arrays[_name(path)]
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return entry(arrays, _name(path), leaf.shape)

    return jax.tree.map_with_path(restore, like)


def entry(arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name not in arrays or arrays[name].shape != shape:
        raise InputError(
            f"The checkpoint is of another model or optimizer: it has no {name} of shape {shape}. "
            "Use the same code as before, or another folder."
        )
    return arrays[name]


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
