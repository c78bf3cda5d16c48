import pytest

from kdjax.data.files import read_data_file
from kdjax.errors import InputError
from kdjax.problem import classes as rules
from kdjax.problem.classes import Classes, resolve_classes


def resolve(*files):
    return resolve_classes([dict.fromkeys(names, f"file {n}") for n, names in enumerate(files)])


def test_numbers_are_one_class_across_files():
    classes = resolve(["1", "-1"], ["1.0e+00", "2.0"], ["2,0"])
    assert classes == {"1": 1, "-1": -1, "1.0e+00": 1, "2.0": 2, "2,0": 2}
    assert all(type(name) is int for name in classes.values())


@pytest.mark.parametrize("names", [["0.5", "1"], ["007", "12"], ["1", "NaN"], ["1" * 20, "2"]])
def test_other_names_keep_their_spelling(names):
    assert resolve(names) == {name: name for name in names}


def test_fractions_take_their_first_spelling():
    assert resolve(["0.5"], ["0.50"]) == {"0.5": "0.5", "0.50": "0.5"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([["1.1", "1.10"]], r"'1.1' \(file 0\) and '1.10' \(file 0\) differ only in how the num"),
        ([["1", "other"], ["1.0"]], "differ only in how the number is written"),
        ([["cat"], ["Cat"]], r"'cat' \(file 0\) and 'Cat' \(file 1\) differ only in case"),
        ([["sea lion", "sealion"]], "differ only in case or spacing"),
    ],
)
def test_near_misses_are_errors(files, message):
    with pytest.raises(InputError, match=message):
        resolve(*files)


def test_files_and_python_have_one_rule_and_one_limit(write, monkeypatch):
    twins = ["Ros\u00e9", "rose\u0301"]
    for check in (resolve, lambda names: Classes(names, ())):
        with pytest.raises(InputError, match="differ only in case or spacing"):
            check(twins)
    monkeypatch.setattr(rules, "MOST_CLASSES", 1)
    with pytest.raises(InputError, match="over 1 classes"):
        Classes(["x"], ["y"])
    with pytest.raises(InputError, match=r"over 1 classes in the labels of data\.csv"):
        read_data_file(write("a,label\n1,x\n2,y\n"))
