import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, log_loss

import kdjax

MODULE = """
import json
import numpy as np

def teacher(rows):
    scores = np.exp(2 * np.asarray(rows, float)[:, :4])
    return scores / scores.sum(1, keepdims=True)

def invent(rows, rng):
    return rows + rng.normal(size=rows.shape)

def first_recall(labels, probs):
    return np.mean(probs[labels == 0].argmax(1) == 0)

def log(check):
    with open("checks.jsonl", "a") as file:
        print(json.dumps(check), file=file)
"""
TEACHER = "--teacher study_code:teacher:classes=a,b,c,d"
SMALL = "--set hidden=8 --steps 12"


@pytest.fixture
def run(kdjax_command, blobs, monkeypatch):
    """Runs a command that must succeed."""
    monkeypatch.delitem(sys.modules, "study_code", raising=False)
    Path("study_code.py").write_text(MODULE)
    rows = pd.DataFrame(blobs[0]).add_prefix("x").assign(label=np.array(list("abcd"))[blobs[1]])
    rows[:80].to_csv("train.csv", index=False)
    rows[80:].to_csv("test.csv", index=False)
    rows.drop(columns="label").to_csv("unlabelled.csv", index=False)

    def succeed(line):
        status, out, err = kdjax_command(line)
        assert status == 0, err
        return out + err * line.startswith(("fit", "sweep"))

    return succeed


@pytest.mark.slow
def test_a_study_is_run_summarised_and_evaluated(run):
    grids = "--grid method=supervised --grid or --grid method=hinton --grid temperature=1,2,4"
    printed = run(
        f"sweep train.csv {TEACHER} {grids} {SMALL} --seeds 2 --prune 2 --test test.csv --out out "
        "--learning-rate 0.05 --metric study_code:first_recall --callback study_code:log"
    )
    runs, test = pd.read_csv("out/runs.csv"), pd.read_csv("test.csv")
    assert runs["temperature"].fillna(0).tolist() == [0, 0, 1, 1, 2, 2, 4, 4]
    assert runs["pruned"].any() and "val_first_recall" in printed and "test_accuracy" in printed
    assert set(pd.read_json("checks.jsonl", lines=True)["run"]) == set(range(8))

    summary = pd.read_csv(io.StringIO(run("summary out")))
    expected = runs["test_accuracy"].to_numpy().reshape(4, 2).mean(1)
    np.testing.assert_allclose(summary["test_accuracy_mean"], expected)

    saved = kdjax.load_sweep("out")
    for flag, student in [("", saved.best), ("--ensemble", saved.ensemble())]:
        probs = pd.read_csv(io.StringIO(run(f"predict out test.csv {flag}")))
        np.testing.assert_allclose(probs[list("abcd")], student.predict_proba(test), atol=1e-5)
        scores = json.loads(run(f"evaluate out test.csv {TEACHER} --json {flag}"))
        assert scores["accuracy"] == pytest.approx(accuracy_score(test.label, probs.prediction))
        expected = log_loss(test.label, student.predict_proba(test))
        assert scores["log_loss"] == pytest.approx(expected, 1e-3)
    assert "recall: a" in run("evaluate out test.csv")
    run("export out --ensemble --format safetensors --out all.safetensors")
    exported = kdjax.load("all.safetensors").predict_proba(test)
    np.testing.assert_allclose(exported, probs[list("abcd")], atol=1e-5)


def test_a_budget_and_a_generator(run):
    flags = f"{TEACHER}:concurrency=2:retries=1:backoff=0.1:batch_size=50 {SMALL} --method uhc"
    printed = run(f"fit unlabelled.csv {flags} --queries 300 --invent study_code:invent --out out")
    assert "Rows sent: 300 to" in printed


def test_with_no_labels_agreement_chooses(run):
    flags = f"{TEACHER} {SMALL} --grid learning_rate=0.000001,0.05 --patience 50"
    assert "val_agreement" in run(f"sweep unlabelled.csv {flags} --out out")
    assert kdjax.load_sweep("out").best_row == 1


def test_a_column_of_weights_is_no_feature(run, kdjax_command):
    rows = pd.read_csv("train.csv")
    rows.assign(Weight=(rows["label"] != "a") * 2).to_csv("weighted.csv", index=False)
    flags = "--weight-column weight --method supervised --steps 60 --learning-rate 0.05"
    run(f"fit weighted.csv {flags} --set hidden=8 --out out")
    student = kdjax.load("out")
    assert list(student.feature_names) == list(rows)[:5]
    assert set(student.predict(rows)) == set("bcd")

    rows.assign(weight=[1, -1] * 40).to_csv("weighted.csv", index=False)
    assert "line 3: a weight must be" in kdjax_command(f"fit weighted.csv {flags} --out new").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--invent study_code:invent", "--invent needs --queries"),
        ("--metric study_code:missing", "missing"),
        ("--test unlabelled.csv", "has no labels, which test needs"),
        ("--test-labels y.npy", "--test-labels needs --test"),
        ("--weight-column w", "has no column 'w'"),
    ],
)
def test_mistakes_get_one_line(run, kdjax_command, flags, message):
    status, _, err = kdjax_command(f"sweep train.csv {TEACHER} {flags} --out out")
    assert status == 2 and message in err.splitlines()[-1]


def test_transforms_and_their_grid(kdjax_command, blobs):
    np.save("x.npy", blobs[0])
    np.save("y.npy", blobs[1])
    line = "sweep x.npy --labels y.npy --method supervised --steps 4 --out runs --augment"
    assert "not 'wobble'" in kdjax_command(f"{line} mixup,wobble").err
    run = kdjax_command(f"{line} Jitter=0.2 --augment mixup --grid mixup=0,0.5")
    assert run.status == 0, run.err
    table = kdjax.load_sweep("runs").table
    assert table["mixup"].tolist() == [0, 0.5] and table["train_loss"].nunique() == 2
    saved = json.loads(Path("runs/settings.json").read_bytes())
    assert '"deviation": 0.2' in json.dumps(saved)
