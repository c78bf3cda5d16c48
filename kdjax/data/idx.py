"""IDX, the format of MNIST and its relatives."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from kdjax.data.arrays import check_size
from kdjax.errors import InputError

_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_idx(path: str | Path) -> np.ndarray:
    """Reads the array in an IDX file, which is gzipped if its name ends in `.gz`."""
    path = Path(path)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            zeros, kind, rank = struct.unpack(">HBB", file.read(4))
            if zeros or kind not in _TYPES:
                raise InputError(
                    f"{path} is not an IDX file. If it is gzipped, add .gz to its name."
                )
            shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_TYPES[kind])
            size = math.prod(shape) * dtype.itemsize
            check_size(path, size)
            content = file.read(size + 1)
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error) as error:
        raise InputError(f"{path} is damaged: delete it and get it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) != size:
        raise InputError(f"{path} is not a whole IDX file of shape {shape}: get it again.")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))
