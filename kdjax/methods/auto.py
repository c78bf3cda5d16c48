"""The default method."""

from kdjax.methods.base import Method
from kdjax.methods.dkdhtl import DKDHTL
from kdjax.methods.supervised import Supervised
from kdjax.methods.tc import TC
from kdjax.methods.uhc import UHC


def pick(*, teachers: int, labels: int) -> Method:
    if not teachers:
        return Supervised()
    if not labels:
        return UHC()
    return DKDHTL() if teachers == 1 else TC()
