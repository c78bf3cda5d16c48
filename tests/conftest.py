import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets."""
    if not os.environ.get("KDJAX_DATA"):
        pytest.skip("needs real data: set KDJAX_DATA")
    return Path(os.environ["KDJAX_DATA"])
