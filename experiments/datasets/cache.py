"""Keep arrays that are slow to derive."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from experiments.datasets.lookup import cache_dir


def cached(
    name: str, inputs: Iterable[bytes], compute: Callable[[], Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """The arrays that `compute` gives, stored under a hash of the `inputs` that decide them."""
    key = hashlib.sha256()
    for part in inputs:
        key.update(hashlib.sha256(part).digest())
    path = cache_dir() / "derived" / f"{name}-{key.hexdigest()[:16]}.npz"
    if not path.exists():
        _write(path, compute())
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def _write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renaming is atomic, so neither an interruption nor a second writer leaves half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        np.savez_compressed(draft, allow_pickle=False, **arrays)
        draft.replace(path)
