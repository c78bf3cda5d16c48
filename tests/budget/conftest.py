import numpy as np
import pytest

import kdjax
from kdjax.budget import pilot


class Counted(kdjax.Teacher):
    """A teacher that keeps what it was sent, and fails once it has had `fails_after` rows."""

    def __init__(self, predict, classes=None, fails_after=np.inf, **options):
        self.batches = []

        def noted(rows):
            self.batches.append(rows)
            if self.count > fails_after:
                raise KeyboardInterrupt
            return predict(rows)

        super().__init__(noted, classes, **options)

    @property
    def count(self):
        return sum(map(len, self.batches))

    @property
    def rows(self):
        return np.concatenate(self.batches)


@pytest.fixture
def counted(blob_teacher):
    """Makes a counted teacher, by default of the blobs."""

    def make(predict=None, classes=(0, 1, 2, 3), **options):
        return Counted(predict or blob_teacher(classes).predict, classes, **options)

    return make


@pytest.fixture
def sweep():
    def short(x, y=None, **options):
        defaults = {"steps": 10, "devices": 1, "hidden": 8, "method": "uhc"}
        return kdjax.sweep(x, y, **defaults | options)

    return short


@pytest.fixture
def no_pilot(monkeypatch):
    """Chooses rows without training a student, for a test of how many are paid for."""

    def even(plan, answers, most, index):
        return np.full((len(index), answers.num_classes), 1 / answers.num_classes)

    monkeypatch.setattr(pilot, "probabilities", even)
