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


def test_a_join_by_id(write):
    data = read_rows(write("ID,a\n07,1\n7,2\n"), id_column="id")
    path = write(",x,id,y\n0,1,7,0\n1,0.5,other,0.5\n2,0,07,1\n", "teacher.csv")
    predictions = read_predictions(path, data, "id")
    assert predictions.names == ("x", "y")
    assert predictions.probs.tolist() == [[0, 1], [1, 0]]
    assert predictions.lines.tolist() == [4, 2]


@pytest.mark.parametrize(
    ("data", "teacher", "message"),
    [
        ("id,a\np,1\np,2\n", "", "data.csv, line 3: the id 'p' is also that of line 2"),
        ("id,a\np,1\n,2\n", "", "data.csv, line 3: the id is empty"),
        ("id,a\np,1\n", "id,x,y\np,1,0\np,1,0\n", "teacher.csv, line 3: the id 'p' is also"),
        ("id,a\np,1\n", "id,x,y\nP,1,0\n", r"lacks 1 of the data's ids, first 'p' \(data.csv"),
        ("id,a\np,1\n", "x,y\n1,0\n", "teacher.csv has no column 'id'"),
    ],
)
def test_faulty_ids(write, data, teacher, message):
    with pytest.raises(InputError, match=message):
        read_predictions(
            write(teacher, "teacher.csv"), read_rows(write(data), id_column="id"), "id"
        )


@pytest.mark.parametrize("data", [",a\n0,1\n1,2\n", ",a\n1,1\n5,2\n", "a\n1\n2\n"])
def test_an_index_that_differs(write, data):
    with pytest.raises(InputError, match=r"teacher.csv, line \d: the pandas index is"):
        read_predictions(write(",x,y\n1,1,0\n0,0,1\n", "teacher.csv"), read_rows(write(data)))


@pytest.mark.parametrize("data", [",a\n9,1\n4,2\n", "a\n1\n2\n"])
def test_an_index_that_agrees_or_says_nothing(write, data):
    path = write(",x,y\n9,1,0\n4,0,1\n", "teacher.csv")
    assert read_predictions(path, read_rows(write(data))).probs.tolist() == [[1, 0], [0, 1]]
