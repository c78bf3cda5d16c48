"""A small raw table, and a teacher that takes it as it is."""

import numpy as np
import pandas as pd


def shops(rows, seed=0):
    rng = np.random.default_rng(seed)
    days = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(20_000, size=rows), "h")
    table = pd.DataFrame(
        {
            "town": rng.choice(["Lund", " Malmö", "Oslo"], rows),
            "floor area": rng.lognormal(4, 1, rows).round(1),
            "opened": days,
            "chain": rng.random(rows) < 0.5,
            "size": pd.Categorical(rng.integers(3, size=rows)),
        },
        index=rng.permutation(rows) + 1000,
    )
    for name in ("town", "floor area", "opened"):
        table[name] = table[name].mask(rng.random(rows) < 0.1)
    return table


def shop_teacher(rows):
    score = 4 * (rows["town"] == "Oslo") + 5 * rows["floor area"].isna() + 2 * rows["chain"] - 3
    good = 1 / (1 + np.exp(-score.to_numpy(float)))
    return np.c_[1 - good, good]
