"""Methods by name, and which of them suit a problem."""

from kdjax.errors import InputError
from kdjax.methods.auto import Auto
from kdjax.methods.base import Method
from kdjax.methods.classic import DIST, DecoupledKD, Hinton, StandardisedKD, TopK
from kdjax.methods.dkdhtl import DKDHTL
from kdjax.methods.self_train import SelfTrain
from kdjax.methods.skdhtl import SKDHTL
from kdjax.methods.sup_uhc import SupUHC
from kdjax.methods.supervised import Supervised
from kdjax.methods.tc import TC
from kdjax.methods.uhc import UHC

_PAPERS = (Supervised, SKDHTL, DKDHTL, TC, UHC, SupUHC, SelfTrain)
_CLASSIC = (Hinton, DecoupledKD, DIST, StandardisedKD, TopK)
METHODS: dict[str, type[Method]] = {method.name: method for method in (Auto, *_PAPERS, *_CLASSIC)}


def as_method(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if isinstance(method, str) and method.lower() in METHODS:
        return METHODS[method.lower()]()
    raise InputError(f"Unknown method {method!r}. Use one of {', '.join(METHODS)}.")


def check_suits(method: Method, *, teachers: int, labels: int) -> None:
    if not teachers and not labels:
        raise InputError("There is nothing to learn from: give labels, teachers or both.")
    if need := method.lacks(teachers=teachers, labels=labels):
        able = [n for n, m in METHODS.items() if not m().lacks(teachers=teachers, labels=labels)]
        raise InputError(
            f"Method {method.name!r} needs {need}, but there are {teachers} teacher(s) and "
            f"{labels} labelled row(s). These methods can use that: {', '.join(able)}."
        )
