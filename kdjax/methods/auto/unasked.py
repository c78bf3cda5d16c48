"""Moved to `kdjax.geometry`."""

import sys

from kdjax.geometry import unasked

sys.modules[__name__] = unasked
