"""The experiment that distils a language model from a top k."""

import sys

import numpy as np
import pandas as pd
import pytest

from experiments import language_model, options


@pytest.mark.slow
def test_each_student_learns_a_cycle_and_the_teachers_one_sees_no_label():
    runs = np.arange(100 * 9).reshape(100, 9) % 5
    # This teacher is sure that each token repeats, which the text never does.
    answers = {
        "runs": runs,
        "top_ids": np.stack([runs[:, :-1], np.full((100, 8), 7)], -1),
        "top_log_probs": np.tile(np.log([0.9, 0.05], dtype="f4"), (100, 8, 1)),
        "loss": np.arange(100.0),
        "vocabulary": np.array(8),
    }
    loss = language_model.compare(answers, epochs=3)["loss"]
    assert loss["token counts"] == pytest.approx(np.log(5), abs=0.01)
    assert loss["text alone"] < 0.1 < loss["both"] < np.log(5) < loss["top 20 alone"]
    assert loss["teacher"] == np.arange(90, 100).mean()


def test_a_quick_run_skips_without_the_teacher(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(options.runtime, "cache_compilations", lambda: None)
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["language_model", "--quick"])
    language_model.main()
    assert capsys.readouterr().out.startswith("Skipped: distilbert/distilgpt2 needs torch")


def test_the_manual_gives_the_recorded_losses():
    page = (options.CHECKOUT / "docs/losses.md").read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.startswith("|")]
    for row in pd.read_csv(
        options.CHECKOUT / "experiments/results/language_model.csv"
    ).itertuples():
        assert any(row.model in line and line.endswith(f"| {row.loss:.2f} |") for line in rows)
