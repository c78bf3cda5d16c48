import gzip
from pathlib import Path

import numpy as np
import pytest

from kdjax.data import datafile, read_idx
from kdjax.data.files import read_data_file
from kdjax.errors import InputError

X = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
IMAGES = bytes.fromhex("00000803 00000003 00000002 00000002") + X.tobytes()


@pytest.fixture(autouse=True)
def _rows(write):
    np.save("x.npy", X)


def labels_of(rows):
    return rows.labels.fillna("-").tolist()


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([1, np.nan, 2], ["1", "-", "2"]),
        ([[1], [0], [2]], ["1", "0", "2"]),
        (["None", "", "Rosé"], ["None", "-", "Rosé"]),
        ([b"a", b"b", b"a"], ["a", "b", "a"]),
    ],
)
def test_labels_in_an_array(y, expected):
    np.save("y.npy", y)
    np.savez_compressed("both.npz", X=X, y=y, notes=np.array([{}]))
    for rows in (read_data_file("x.npy", labels=Path("y.npy")), read_data_file("both.npz")):
        np.testing.assert_array_equal(rows.x, X, strict=True)
        assert labels_of(rows) == expected


@pytest.mark.parametrize(
    "text",
    [
        "sea lion\n\nNA\n",
        "\ufeffsea lion\r\n\r\nNA\r\n\r\n\r\n",
        'Label\nsea lion\n""\nNA',
        ",label\n0,sea lion\n1,\n2,NA\n",
        "label;note\nsea lion;a\n;\n;b\nNA;c\n",
    ],
)
def test_labels_as_text(write, text):
    rows = read_data_file("x.npy", labels=Path(write(text, "y.txt")))
    assert labels_of(rows) == ["sea lion", "-", "NA"]
    assert rows.spellings["NA"].startswith("y.txt, line ")


@pytest.mark.parametrize("header", ["", "label\n", "Our labels\n\nLabel\n"])
def test_labels_may_all_have_blanks(write, header):
    path = Path(write(header + "very good\nvery bad\nvery good\n", "y.txt"))
    assert labels_of(read_data_file("x.npy", labels=path)) == ["very good", "very bad", "very good"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind\na\nb\nc\n", "4 labels, but x.npy has 3 rows"),
        ("0,a\n1,b\n2,c\n", "no column 'label'"),
    ],
)
def test_labels_are_never_shifted(write, text, message):
    with pytest.raises(InputError, match=message):
        read_data_file("x.npy", labels=Path(write(text, "y.csv")))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"x": np.array([[{}]])}, "Python objects"),
        ({"x": [["a"]]}, "not plain numbers"),
        ({"x": [1, 2]}, r"shape \(2,\)"),
        ({"x": [[1, 2], [3, np.nan]]}, r"a.npz, row 1, at \[1\]: the value is missing"),
        ({"x": [[1e39]]}, "too large"),
        ({"x": X, "y": [1]}, "3 rows, but 1 labels"),
        ({"x": X, "y": np.eye(3)}, "one-hot"),
        ({"x_train": X, "x_test": X}, "'x_train', 'x_test'. Name the rows x"),
    ],
)
def test_faults(saved, message):
    np.savez("a.npz", **saved)
    with pytest.raises(InputError, match=message):
        read_data_file("a.npz")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.idx", "a.idx.gz", "a.parquet"])
@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n"])
def test_a_file_that_is_not_what_its_name_says(write, name, content):
    with pytest.raises(InputError, match=name):
        read_data_file(write(content, name))


def test_idx(write):
    labels = Path(write(bytes.fromhex("00000801 00000003 070009"), "t-labels.idx1-ubyte"))
    rows = read_data_file(write(gzip.compress(IMAGES), "t-images-idx3-ubyte.gz"), labels=labels)
    np.testing.assert_array_equal(rows.x, X[..., np.newaxis], strict=True)
    assert labels_of(rows) == ["7", "0", "9"]
    assert read_idx(write(bytes.fromhex("00000b01 00000002 0102 fffe"))).tolist() == [258, -2]


def test_limits(write, monkeypatch):
    with pytest.raises(InputError, match="past the limit of 4 GiB"):
        read_idx(write(bytes.fromhex("00000802 00010000 00010001")))  # A header and no more.
    np.savez_compressed("a.npz", x=X)
    monkeypatch.setattr(datafile, "MAX_BYTES", 11)
    with pytest.raises(InputError, match="past the limit"):
        read_data_file("a.npz")
    assert isinstance(read_data_file("x.npy").values.base, np.memmap)  # so it has no limit


def test_rows_are_reshaped_only_where_their_order_is_plain():
    assert read_data_file("x.npy", None, (2, 2, 1)).shape == (2, 2, 1)
    np.save("turned.npy", np.zeros((1, 3, 2)))
    with pytest.raises(InputError, match=r"shape \(3, 2\), but the student takes \(2, 3\)"):
        read_data_file("turned.npy", None, (2, 3))
