import numpy as np
import pytest

from kdjax.data import read_ucr
from kdjax.data.files import read_data_file
from kdjax.errors import InputError

TAGS = "# A comment: @data\n@problemName Toy\n@classLabel true Up down\n@DATA\n"


def test_one_channel(write):
    text = "\ufeff" + (TAGS + "1,2.5:Up\n\n-3, 4e1:\n").replace("\n", "\r\n")
    rows = read_data_file(write(text, "a.ts"))
    assert rows.x.tolist() == [[1, 2.5], [-3, 40]]
    assert rows.labels.fillna("-").to_dict() == {5: "Up", 7: "-"}


def test_channels_of_unequal_series(write):
    rows = read_data_file(write(TAGS + "1,?,3:4,5,6:Up\n7:8:down\n", "a.ts"), keep_gaps=True)
    assert rows.shape == (None, 2)
    np.testing.assert_array_equal(rows.x[0], [[1, 4], [np.nan, 5], [3, 6]])
    assert rows.x[1].tolist() == [[7, 8]]


def test_no_labels(write):
    rows = read_data_file(write("@classLabel false\n@data\n1,2:3,4\n", "a.ts"))
    assert (rows.x.tolist(), rows.spellings) == ([[[1, 3], [2, 4]]], {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2:a\n", "no line @data"),
        (TAGS, "no series"),
        ("@timeStamps True\n" + TAGS, "time stamps"),
        ("@targetLabel true\n@data\n1:0.5", "regression"),
        (TAGS + "1,2:Up\n1,2\n", "line 6: a channel or the label is missing"),
        (TAGS + "1,2:3:Up\n", "line 5: the channels have 1 to 2 steps"),
        (TAGS + "1,x:Up\n", "line 5: .*'x'"),
        (TAGS + "1,inf:Up\n", "line 5, channel 1, step 2: the value is infinite"),
        (TAGS + "1,2:?,?:Up\n", "line 5: a series or channel has no value"),
        ("@equalLength true\n@seriesLength 1\n" + TAGS + "1,5:Up\n", "line 7: 2 steps"),
    ],
)
def test_faults(write, text, message):
    with pytest.raises(InputError, match=message):
        read_data_file(write(text, "a.ts"), keep_gaps=True)


def test_read_ucr_takes_a_ts_file(write):
    x, y = read_ucr(write(TAGS + "1,?:2\n3,4:1\n", "a.ts"))
    np.testing.assert_array_equal(x, np.float32([[1, np.nan], [3, 4]]), strict=True)
    assert y.tolist() == [2, 1]
    x, y = read_ucr(write(TAGS + "1,2:4,5:Up\n7:8:\n", "b.ts"))
    assert [row.tolist() for row in x] == [[[1, 4], [2, 5]], [[7, 8]]]
    assert y.tolist() == ["Up", None]
