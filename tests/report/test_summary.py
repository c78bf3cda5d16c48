import numpy as np
import pandas as pd
import pytest

import kdjax
from kdjax.sweeping.record import Record


def test_a_row_for_each_setting_and_split(study):
    table, summary = study[0].table, study[0].summary()
    assert list(summary)[:4] == ["method", "learning_rate", "temperature", "split"]
    assert list(summary)[-3:] == ["runs", "diverged", "pruned"]
    assert summary.index.tolist() == list(range(0, 16, 2))
    assert summary["temperature"].isna().tolist() == [True] * 4 + [False] * 4
    assert summary["split"].tolist() == [("seeded", 1), "=fixed"] * 4
    assert summary["runs"].tolist() == [2] * 8
    assert summary["diverged"].tolist() == [0, 0, 2, 2, 0, 0, 0, 0]
    assert summary["pruned"].sum() == table["pruned"].sum() > 0
    for score in ("train_loss", "val_accuracy", "test_accuracy", "test_log_loss"):
        pairs = np.where(table["diverged"], np.nan, table[score]).reshape(8, 2)
        np.testing.assert_allclose(summary[f"{score}_mean"], pairs.mean(1), 1e-6)
        np.testing.assert_allclose(summary[f"{score}_std"], pairs.std(1, ddof=1), 1e-4)


def board(scores, diverged=(), pruned=()):
    rows = np.arange(len(scores))
    fates = {"diverged": np.isin(rows, diverged), "pruned": np.isin(rows, pruned)}
    table = pd.DataFrame({"steps": 7, "val_accuracy": scores} | fates)
    points = [{"steps": n} for n in (10, 20, 30)]
    return Record(table, points, rows // 2, "val_accuracy", 1, history=None, student=None)


def test_a_diverged_run_is_left_out_and_a_setting_keeps_its_own_steps():
    summary = board([0.9, np.nan, 0.5, 0.7, 0.1, 0.1], diverged=[1]).summary()
    assert summary["steps"].tolist() == [10, 20, 30]
    np.testing.assert_allclose(summary["val_accuracy_mean"], [0.9, 0.6, 0.1])
    np.testing.assert_allclose(summary["val_accuracy_std"], [np.nan, 0.02**0.5, 0])


def test_whole_settings_win():
    scores = [np.nan, 0.9, 0.5, 0.7, 0.8, 0.8]
    assert board(scores, diverged=[0]).best_runs() == [4, 5]
    assert board(scores, diverged=[0], pruned=[4, 5]).best_runs() == [2, 3]
    assert board(scores, diverged=[0], pruned=[2, 3, 4, 5]).best_runs() == [1]
    assert board([np.nan] * 6, diverged=[0, 1, 2]).best_runs() == [4, 5]
    with pytest.raises(kdjax.InputError, match="too few labels"):
        board([np.nan] * 6, diverged=[0]).best_runs()
