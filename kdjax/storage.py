"""Arrays and text on disk. This is the only module that uses Orbax, which is slow to import."""

import os
import textwrap
from pathlib import Path
from typing import Any

import jax
import numpy as np


def write_arrays(folder: Path, tree: Any) -> None:
    """Writes a new folder. Of several hosts, Orbax lets only the first write NumPy arrays.

    Raises:
        OSError: If it cannot be written, as on a full disk.
    """
    import orbax.checkpoint as ocp

    arrays = ocp.args.StandardSave(jax.tree.map(np.asarray, tree))
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder.resolve(), args=arrays)
    except Exception as error:  # TensorStore reports the system's errors as `ValueError`
        raise OSError(f"Cannot write {folder}: {_brief(error)}") from error


def read_arrays(folder: Path, shapes: Any) -> Any:
    """Restores into host arrays of these `shapes`, so the devices that saved do not matter.

    Raises:
        ValueError: If the folder is damaged, or holds other arrays.
    """
    import orbax.checkpoint as ocp

    try:
        target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
        with _checkpointer() as checkpointer:
            tree = checkpointer.restore(folder.resolve(), args=ocp.args.StandardRestore(target))
    except Exception as error:  # Orbax and TensorStore report damage with many types
        raise ValueError(_brief(error)) from error
    if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, target):
        raise ValueError("their shapes differ")
    return tree


def replace_text(path: Path, text: str, *, draft: Path) -> None:
    """Writes `path` whole or not at all, by way of `draft`."""
    with draft.open("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)


def _brief(error: Exception) -> str:
    return textwrap.shorten(str(error), 200, placeholder=" ...")


def _checkpointer() -> Any:
    """One that waits for no other host."""
    import orbax.checkpoint as ocp

    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
