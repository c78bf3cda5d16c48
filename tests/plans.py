"""A sweep up to the point of training."""

import contextlib
from unittest import mock

import pytest

import kdjax
from kdjax.sweeping.plan import with_runs


class Planned(Exception):
    pass


@contextlib.contextmanager
def stopped_before_training():
    """Gives a list, which holds the sweep's plan once the block has ended."""

    def stop(*args, **options):
        plans.append(with_runs(*args, **options))
        raise Planned

    plans = []
    with mock.patch("kdjax.api.with_runs", stop), pytest.raises(Planned):
        yield plans


def planned(x, y=None, **options):
    with stopped_before_training() as plans:
        kdjax.sweep(x, y, **options)
    return plans[0]
