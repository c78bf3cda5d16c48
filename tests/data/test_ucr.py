import gzip

import numpy as np
import pytest

from kdjax.data import read_ucr
from kdjax.data.files import read_rows, read_rows_like
from kdjax.errors import InputError

TSV = "2\t0.5\t-1.25\t3\n-1\tNaN\t2\t4.5\n"
X = [[0.5, -1.25, 3], [np.nan, 2, 4.5]]
TXT = (
    "   2.0000000e+00   5.0000000e-01  -1.2500000e+00   3.0000000e+00\r\n"
    "  -1.0000000e+00             NaN   2.0000000e+00   4.5000000e+00 \r\n\r\n"
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", TSV),
        ("a.tsv.gz", gzip.compress(TSV.encode(), mtime=0)),
        ("a.txt", TXT),
        ("commas.txt", TSV.replace("\t", ",")),
        ("title.tsv", "Two short series\n\n" + TSV),
        ("trailing-tabs.tsv", TSV.replace("\n", "\t\n")),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_forms_of_the_archive(write, name, content):
    x, y = read_ucr(write(content, name))
    np.testing.assert_array_equal(x, np.array(X, np.float32), strict=True)
    np.testing.assert_array_equal(y, np.array([2, -1]), strict=True)


def test_an_empty_label_is_no_label(write):
    x, y = read_ucr(write("\t1.5\t2\t3\nwalk\t3\t4\t5\n", "a.tsv"))
    assert x.tolist() == [[1.5, 2, 3], [3, 4, 5]]
    assert y.tolist() == [None, "walk"]


def test_training_refuses_a_gap_with_its_place(write):
    with pytest.raises(InputError, match=r"a.tsv, line 2, column 2: the value is missing or NaN"):
        read_rows(write(TSV, "a.tsv"))


def test_a_header_is_not_taken_for_a_series(write):
    with pytest.raises(InputError, match="line 1, column 2: 'a' is not a number"):
        read_ucr(write("label\ta\tb\n1\t2\t3\n", "a.tsv"))


@pytest.mark.parametrize("label", ["", "\t", "7\t"])
def test_rows_for_a_student_come_with_or_without_labels(write, label):
    path = write(f"{label}0.5\t1\t2\n{label}3\t4\t5\n", "a.tsv")
    assert read_rows_like(path, None, (3,)).x.tolist() == [[0.5, 1, 2], [3, 4, 5]]


def test_series_of_another_length_are_refused(write):
    with pytest.raises(InputError, match="has 3 columns, but the student takes 5 values"):
        read_rows_like(write("1\t0.5\t2\n", "a.tsv"), None, (5,))


def test_melbourne_pedestrian_keeps_its_gaps(data_dir):
    folder = data_dir / "ucr" / "MelbournePedestrian"
    parts = [read_ucr(folder / f"MelbournePedestrian_{part}.tsv") for part in ("TRAIN", "TEST")]
    x, y = map(np.concatenate, zip(*parts, strict=True))
    assert x.shape == (1194 + 2439, 24)
    assert np.isnan(x).any(axis=1).sum() == 176
    assert np.nanmax(x) == 9682
    assert set(y) == set(range(1, 11))
