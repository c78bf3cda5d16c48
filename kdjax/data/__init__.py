"""Readers of users' files.

`files` chooses a reader by the file's name, and every reader returns a `DataFile`. A message names
a remedy as a flag, since only the command line has these options.
"""

from kdjax.data.arrays import read_idx
from kdjax.data.series import read_ucr
from kdjax.data.tfds import read_tfds

__all__ = ["read_idx", "read_tfds", "read_ucr"]
