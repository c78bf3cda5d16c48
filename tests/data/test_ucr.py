import gzip

import numpy as np
import pytest

from kdjax.data import read_ucr
from kdjax.data.files import read_data_file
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
        read_data_file(write(TSV, "a.tsv"))


def test_a_header_is_not_taken_for_a_series(write):
    with pytest.raises(InputError, match="line 1, column 2: 'a' is not a number"):
        read_ucr(write("label\ta\tb\n1\t2\t3\n", "a.tsv"))


@pytest.mark.parametrize("label", ["", "\t", "7\t"])
def test_rows_for_a_student_come_with_or_without_labels(write, label):
    path = write(f"{label}0.5\t1\t2\n{label}3\t4\t5\n", "a.tsv")
    assert read_data_file(path, None, (3,)).x.tolist() == [[0.5, 1, 2], [3, 4, 5]]


def test_series_of_another_length_are_refused(write):
    with pytest.raises(InputError, match="has 3 columns, but the student takes 5 values"):
        read_data_file(write("1\t0.5\t2\n", "a.tsv"), None, (5,))


def test_melbourne_pedestrian_keeps_its_gaps(data_dir):
    folder = data_dir / "ucr" / "MelbournePedestrian"
    parts = [read_ucr(folder / f"MelbournePedestrian_{part}.tsv") for part in ("TRAIN", "TEST")]
    x, y = map(np.concatenate, zip(*parts, strict=True))
    assert (x.shape, x.dtype) == ((1194 + 2439, 24), np.float32)
    assert np.isnan(x).any(axis=1).sum() == 176
    assert np.nanmax(x) == 9682
    assert set(y) == set(range(1, 11))


def lines(*columns):
    return "".join("\t".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


MEASURED = np.random.default_rng(0).normal(5, 1, (3, 40)).round(1)
CLASSES = np.arange(40) % 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("class\t400\t410\n" + lines(CLASSES, *MEASURED[:2]), "label 'class', so .* a header"),
        ("kind\t9\t4\ncat\t1\t2\ndog\t3\t4\ncat\t5\t6\n", "label 'kind', so .* a header"),
        ("Class\t400\t410\ncat\t1\t2\ndog\t3\t4\n", "may be a header.*--label-column"),
        ("400\t410\tclass\n1\t2\t0\n", "line 1 ends in the word 'class'"),
        ("5.1\t3.5\tsetosa\n4.9\t3\tsetosa\n", "line 1 ends in the word 'setosa'"),
        ("5.1\t3.5\t0\n4.9\t3\t1\n", "first column looks like measurements"),
        (lines(*MEASURED), "first column looks like measurements"),
        (lines(range(40), *MEASURED, CLASSES), "last column looks like the labels"),
        (lines(CLASSES[::-1], *MEASURED, CLASSES), "last column looks like the labels"),
        ("1\t2\t3\n2\t3\t4\n1\t3\t4\t9\n", "line 3: no other line has a value in column 4"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_table_is_not_taken_for_series(write, content, message):
    with pytest.raises(InputError, match=message):
        read_data_file(write(content, "a.tsv"))


def test_a_header_of_numbers_is_read_once_its_labels_are_named(write):
    rows = read_data_file(write("class\t400\t410\ncat\t1\t2\n", "a.tsv"), label_column="class")
    assert rows.x.to_dict("list") == {"400": [1], "410": [2]}


@pytest.mark.parametrize(
    "labels", [CLASSES + 0.5, np.arange(40), np.where(CLASSES, "walk", "run"), ["1"] + [""] * 39]
)
def test_unusual_labels_are_still_labels(write, labels):
    x, _ = read_ucr(write(lines(labels, *MEASURED), "a.tsv"))
    np.testing.assert_array_equal(x, MEASURED.T.astype(np.float32), strict=True)


def test_unix_seconds_are_not_rounded(write):
    seconds = [[1704067201, 1704067207], [1704067220, 1704067213]]
    tsv = write(lines([1, 2], *zip(*seconds, strict=True)), "a.tsv")
    ts = write("@data\n" + "".join(f"{a},{b}\n" for a, b in seconds), "a.ts")
    for x in (read_ucr(tsv)[0], read_data_file(tsv).x, read_data_file(ts).x):
        assert x.tolist() == seconds
