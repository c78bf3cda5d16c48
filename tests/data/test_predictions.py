import pytest

from kdjax.data.files import read_rows
from kdjax.data.predictions import read_predictions
from kdjax.errors import InputError


@pytest.fixture
def read(write):
    data = read_rows(write("a,label\n1,x\n2,y\n"))
    return lambda content: read_predictions(write(content, "teacher.csv"), data)


@pytest.mark.parametrize("names", [("None", "NA"), ("0", "1"), ("2.0", "1.0"), ("cat", "cat")])
@pytest.mark.parametrize(
    ("form", "lines"),
    [
        ("{},{}\n0.125,0.875\n1,0\n", [2, 3]),
        ("\ufeffForest, run 3\r\n\r\n{};{}\r\n0,125;0,875\r\n\r\n1;0\r\n", [4, 6]),
        (",{},{}\n0,0.125,0.875\n1,1.0,0.0\n", [2, 3]),
    ],
)
def test_forms(read, names, form, lines):
    predictions = read(form.format(*names))
    assert predictions.names == names
    assert predictions.probs.tolist() == [[0.125, 0.875], [1, 0]]
    assert predictions.lines.tolist() == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,0\n", "teacher.csv has 1 rows, but data.csv has 2"),
        ("0.5,0.5\n1,0\n", "Line 1 was read as its header"),
        ("x,y\n1,0\n1,\n", "teacher.csv, line 3, column 'y': the value is missing"),
    ],
)
def test_faults(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
