import io
import zipfile

import numpy as np
import pytest

from experiments.datasets import load_series, load_ska_teachers, load_ucr
from experiments.datasets.series import fill_gaps
from kdjax.errors import InputError

HAR = {
    "train/X_train.txt": "  2.5000000e-001 -1.0000000e-002\n -1.0000000e+000  5.0000000e-001\n",
    "train/y_train.txt": "5\n1\n",
    "test/X_test.txt": "  1.2500000e-001  0.0000000e+000\n",
    "test/y_test.txt": "6\n",
}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_ped_is_downloaded_filled_and_logged(publisher):
    files = {
        "MelbournePedestrian_TRAIN.txt": "   1.0000000e+00 NaN 1 NaN NaN 7 NaN\n",
        "MelbournePedestrian_TEST.txt": "   1.0000000e+01 0 1 2 3 4 5\n",
    }
    (publisher.folder / "MelbournePedestrian.zip").write_bytes(zipped(files))
    train, test = load_series("PED")
    np.testing.assert_allclose(train.x, np.log([[2, 2, 4, 6, 8, 8]]), rtol=1e-6)
    np.testing.assert_allclose(test.x, np.log([[1, 2, 3, 4, 5, 6]]), rtol=1e-6)
    assert (train.y.tolist(), test.y.tolist()) == ([1], [10])
    assert len(publisher.requests) == 1


def test_a_set_that_aeon_ships_is_read_without_importing_it(local, tmp_path, monkeypatch):
    (folder := tmp_path / "aeon/datasets/data/Toy").mkdir(parents=True)
    (tmp_path / "aeon/__init__.py").write_text("raise ImportError")
    for part, line in {"TRAIN": "1,2:0", "TEST": "3,4:1"}.items():
        (folder / f"Toy_{part}.ts").write_text(f"@classLabel true 0 1\n@data\n{line}\n")
    monkeypatch.syspath_prepend(tmp_path)
    train, test = load_ucr("Toy")
    assert (train.x.tolist(), test.y.tolist()) == ([[1, 2]], [1])
    with pytest.raises(InputError, match=r"Other\.zip was not found"):
        load_ucr("Other")


@pytest.mark.parametrize("form", ["folder", "zip", "zip in a zip"])
def test_har(local, publisher, form):
    files = {f"UCI HAR Dataset/{name}": content for name, content in HAR.items()}
    if form == "folder":
        zipfile.ZipFile(io.BytesIO(zipped(files))).extractall(local / "har")
    else:
        outer = files if form == "zip" else {"UCI HAR Dataset.zip": zipped(files)}
        (publisher.folder / "har.zip").write_bytes(zipped(outer))
    train, test = load_series("HAR")
    np.testing.assert_array_equal(train.x, np.float32([[0.25, -0.01], [-1, 0.5]]), strict=True)
    assert (train.y.tolist(), test.x.tolist(), test.y.tolist()) == ([5, 1], [[0.125, 0]], [6])


def test_empty_series_cannot_be_filled():
    with pytest.raises(InputError, match="Series 1 has no values"):
        fill_gaps(np.array([[1, np.nan], [np.nan, np.nan]]))


def test_unknown_name_lists_the_sets():
    with pytest.raises(InputError, match="SYN, PED, ELEC, HAR"):
        load_series("syn")


@pytest.mark.parametrize(
    ("name", "rows", "steps", "classes"),
    [("SYN", (300, 300), 60, 6), ("PED", (1194, 2439), 24, 10), ("ELEC", (8926, 7711), 96, 7)],
)
def test_real_sets_have_the_archives_sizes(data_dir, name, rows, steps, classes):
    for (x, y), count in zip(load_series(name), rows, strict=True):
        assert (x.shape, x.dtype) == ((count, steps), np.float32)
        assert np.isfinite(x).all()
        assert set(y) == set(range(1, classes + 1))


def test_authors_teachers_score_as_known(data_dir):
    _, test = load_series("SYN")
    teachers = load_ska_teachers()
    assert [list(table) for table in teachers] == [[1, 2, 3, 4], [3, 4, 5, 6]]
    accuracies = [np.mean(table.idxmax(axis=1) == test.y) for table in teachers]
    assert accuracies == pytest.approx([0.667, 0.650], abs=1e-3)
