import numpy as np
import pytest

import kdjax


@pytest.fixture(scope="package")
def noisy(blobs):
    """The blobs, with classes that overlap."""
    x, y = blobs
    return x + np.random.default_rng(1).normal(0, 2, x.shape).astype("f4"), y


@pytest.fixture(scope="package")
def study(noisy, blob_teacher, tmp_path_factory):
    """A pruned list of grids with two splits, one of them seeded, test rows and diverged runs."""
    x, y = noisy

    def seeded(seed):
        rows = np.random.default_rng(seed).permutation(90)
        return kdjax.Split(rows[:60], validation=rows[60:])

    result = kdjax.sweep(
        x[:90],
        y[:90],
        teachers=[blob_teacher([0, 1, 2, 3], name="all")],
        grid=[
            {"method": ["supervised"], "learning_rate": [0.05, 1e30]},
            {"method": ["hinton"], "temperature": [1, 4], "learning_rate": [0.05]},
        ],
        splits={("seeded", 1): seeded, "=fixed": seeded(9)},
        seeds=2,
        test=(x[90:], y[90:]),
        prune=2,
        hidden=8,
        steps=12,
        devices=1,
    )
    result.save(folder := tmp_path_factory.mktemp("study"))
    return result, folder
