"""Moved to `kdjax.geometry`."""

import sys

from kdjax.geometry import embedding

sys.modules[__name__] = embedding
