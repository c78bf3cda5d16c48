import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kdjax

STORED = Path(__file__).parent / "students"


@pytest.fixture(scope="module")
def frame(blobs):
    return pd.DataFrame(blobs[0], columns=list("abcde"))


@pytest.fixture(scope="module")
def student(frame, blobs):
    y = np.array(["None", "Rosé", "=1+1", "01"])[blobs[1]]
    return kdjax.fit(frame, y, method="supervised", hidden=8, steps=5)


def test_a_saved_student_predicts_the_same(student, frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    student.save("new/folder")
    loaded = kdjax.load("new/folder")
    assert loaded.classes == ("01", "=1+1", "None", "Rosé")
    np.testing.assert_array_equal(loaded.predict_proba(frame), student.predict_proba(frame))


@pytest.mark.parametrize("name", ["v1-mlp", "v1-lstm", "v1-cnn"])
def test_a_student_of_every_released_format_opens(name):
    expected = json.loads((STORED / name / "expected.json").read_text())
    loaded = kdjax.load(STORED / name)
    np.testing.assert_allclose(loaded.predict_proba(expected["x"]), expected["probs"], atol=1e-5)
    assert loaded.predict(expected["x"]).tolist() == expected["classes"]


def test_columns_are_matched_by_name(student, frame):
    shuffled = frame[list("edcba")].assign(note="text")
    np.testing.assert_array_equal(student.predict_proba(shuffled), student.predict_proba(frame))
    with pytest.raises(kdjax.InputError, match="'c'"):
        student.predict(frame.drop(columns="c"))


def test_any_number_of_rows_but_only_their_shape(student, blobs):
    many = student.predict_proba(np.tile(blobs[0], (10, 1)))
    np.testing.assert_allclose(many[-120:], student.predict_proba(blobs[0]), atol=1e-6)
    assert student.predict_proba(blobs[0][:0]).shape == (0, 4)
    with pytest.raises(kdjax.InputError, match=r"shape \(5,\)"):
        student.predict(blobs[0][:, :4])


def test_saving_replaces_a_student_and_nothing_else(student, tmp_path):
    student.save(tmp_path / "a")
    (tmp_path / "a" / "notes.txt").write_text("mine")
    student.save(tmp_path / "a")
    assert sorted(entry.name[:7] for entry in (tmp_path / "a").iterdir()) == [
        "notes.t",
        "student",
        "weights",
    ]
    with pytest.raises(kdjax.InputError, match="other files"):
        student.save(tmp_path)


def test_a_save_that_is_cut_short_leaves_the_old_student(student, tmp_path, monkeypatch):
    old = shutil.copytree(STORED / "v1-mlp", tmp_path / "old")

    def full_disk(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", full_disk)
        student.save(old)
    assert kdjax.load(old).classes == kdjax.load(STORED / "v1-mlp").classes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade kdjax"),
        ({"model": {"kind": "os.system", "settings": {}}}, "damaged"),
        ({"model": {"kind": "mlp", "settings": {"hidden": 9}}}, "do not fit"),
        ({"weights": "../elsewhere"}, "names no folder"),
        ({"weights": "weights-00000000"}, "damaged"),
    ],
)
def test_a_damaged_student_gives_a_clear_error(tmp_path, change, message):
    description = shutil.copytree(STORED / "v1-mlp", tmp_path / "s") / "student.json"
    description.write_text(json.dumps(json.loads(description.read_bytes()) | change))
    with pytest.raises(kdjax.InputError, match=message):
        kdjax.load(description.parent)


def test_a_saved_student_does_not_name_its_writers_folder(blobs, tmp_path):
    kdjax.fit(*blobs, method="supervised", hidden=8, steps=1).save(tmp_path / "private-name")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not any(b"private-name" in path.read_bytes() for path in files)
