"""Readers for users' files.

`sheet` finds the table in a text file, and `numbers` and `header` read its cells. `table` and
`ucr` are layouts built on those, and each gives `Rows`. `files` chooses among them.
"""

from kdjax.data.ucr import read_ucr

__all__ = ["read_ucr"]
