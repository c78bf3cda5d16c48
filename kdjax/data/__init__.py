"""Readers for users' files.

`sheet` finds the table in a text file, and `numbers` and `header` read its cells. `table` and
`ucr` are layouts built on those. `parquet`, `ts`, `npy`, `idx`, `images` and `tfds` each read one
other format. All give `Rows`, and `files` chooses among them.
"""

from kdjax.data.idx import read_idx
from kdjax.data.tfds import read_tfds
from kdjax.data.ucr import read_ucr

__all__ = ["read_idx", "read_tfds", "read_ucr"]
