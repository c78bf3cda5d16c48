"""Moved to `kdjax.geometry`."""

import sys

from kdjax.geometry import structure

sys.modules[__name__] = structure
