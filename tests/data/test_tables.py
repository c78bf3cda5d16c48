import gzip

import numpy as np
import pandas as pd
import pytest

from kdjax.data import sheet
from kdjax.data.classes import resolve_classes
from kdjax.data.files import read_rows, read_rows_like
from kdjax.errors import InputError

CLEAN = "width,height,label\n1.5,20,NA\n-2.25,3,Rosé\n0.5,4,\n7,8.125,None\n"
VALUES = [[1.5, 20], [-2.25, 3], [0.5, 4], [7, 8.125]]
LABELS = ["NA", "Rosé", None, "None"]
SEMICOLONS = CLEAN.replace(",", ";")
TABS = CLEAN.replace(",", "\t")


def each_line(template):
    return "".join(template.format(line) + "\n" for line in CLEAN.splitlines())


def assert_is_clean(rows):
    assert rows.feature_names == ("width", "height")
    assert rows.x.to_numpy().tolist() == VALUES
    assert rows.y(resolve_classes([rows.spellings])).tolist() == LABELS


FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "semicolons and decimal commas": SEMICOLONS.replace(".", ","),
    "tabs and decimal commas": TABS.replace(".", ","),
    "quoted decimal commas": 'width,height,label\n"1,5",20,NA\n"-2,25",3,Rosé\n"0,5",4,\n'
    '7,"8,125",None\n',
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
    "title": "Wines of 2024\n\n" + CLEAN,
    "padded title": "Wines; red and white,,\n,,\n" + CLEAN,
    "title with a comma": "Wines, 2024\n" + SEMICOLONS,
    "title over two lines": '"Wines\nof 2024",,\n' + CLEAN,
    "Excel's separator line": "sep=;\n" + SEMICOLONS,
    "index": ",width,height,label\n3,1.5,20,NA\n0,-2.25,3,Rosé\n0,0.5,4,\n1,7,8.125,None\n",
    "index saved twice": each_line("9,{}").replace("9,width", "Unnamed: 0,width"),
    "empty columns": each_line(",{},"),
    "padding": CLEAN.replace(",", " , "),
    "no separator before an empty label": CLEAN.replace("4,\n", "4\n"),
    "label in capitals": CLEAN.replace("label", "Label"),
    "separate accent": CLEAN.replace("é", "e\u0301"),
    "typographic minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_give_the_clean_result(write, form):
    assert_is_clean(read_rows(write(FORMS[form])))


def test_gzipped_tsv_with_a_header_is_a_table(write):
    rows = read_rows(write(gzip.compress(TABS.encode(), mtime=0), "DATA.TSV.GZ"))
    assert_is_clean(rows)
    assert not rows.is_series


def test_label_column_may_be_anywhere(write):
    rows = read_rows(write("a,Kind,label\n1,x,2\n"), label_column="kind")
    assert rows.x.to_dict("list") == {"a": [1], "label": [2]}
    assert rows.labels.tolist() == ["x"]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("name", ["data.csv", "data.tsv"])
def test_pandas_default_column_names_are_a_header(write, name, index):
    text = pd.DataFrame(VALUES).to_csv(sep="\t", index=index)
    rows = read_rows(write(text, name))
    assert rows.feature_names == ("0", "1")
    assert rows.values.tolist() == VALUES


def test_numbers_name_columns_beside_a_label(write):
    assert read_rows(write("400.5,401,label\n1,2,a\n")).feature_names == ("400.5", "401")


def test_truth_values_are_numbers(write):
    rows = read_rows(write("a,b\nTrue,1\n\nFALSE,2\n"))
    assert rows.values.tolist() == [[1, 1], [0, 2]]


def test_decimal_commas_count_wherever_they_first_appear(write):
    rows = read_rows(write("a;b\n" + "1;2\n" * 500 + "1,250;2\n"))
    assert rows.values[-1].tolist() == [1.25, 2]


def test_a_comma_in_a_label_is_no_decimal_mark(write):
    rows = read_rows(write("a;label\n1.5;1,5\n2.5;x\n"))
    assert rows.values.tolist() == [[1.5], [2.5]]


def test_wide_lines(write):
    values = np.random.default_rng(0).normal(size=(2, 500))
    text = pd.DataFrame(values).add_prefix("a long name " * 25).to_csv(index=False)
    np.testing.assert_allclose(read_rows(write(text)).values, values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "data.csv holds no table"),
        ("a,b,label\n", "has a header but no rows"),
        ("label\nx\n", "no column of features"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "line 1: numbers stand where the column names"),
        ("Title\n\na,b\n1,2\n\n3,\n", "line 6, column 'b': the value is missing"),
        ("a,b\n1,NaN\nn/a,2\n", r"line 2, column 'b': the value is missing or NaN \(2 such"),
        ("a,b\n1,2\n-inf,2\n", "line 3, column 'a': the value is infinite"),
        ("a,b\n1,1e300\n", "line 2, column 'b': the value is infinite or too large"),
        ("a,town\n1,Oslo\n2,Rome\n", "line 2, column 'town': 'Oslo' is not a number. Encode"),
        ("a,b\ncm,kg\n1,2\n", "line 2, column 'a': 'cm' is not a number"),
        ('a,b\n"1,234",2\n', "line 2, column 'a': the comma in '1,234' may mark decimals or"),
        ("a;b\n1,5;1.000\n", "line 2, column 'b': '1.000' is not a number. This file has decimal"),
        ("a,b,a\n1,2,3\n", "line 1: columns 1 and 3 are both named 'a'"),
        ("a,b\n1,2\n1,2,5\n", "line 3: column 3 has a value, but no name"),
        ("a,b\n" + "1,2\n" * 200 + "1,2,5\n", "Expected 2 fields in line 202, saw 3"),
        ('a,label\n1,"x\n2,y\n3,"z\n', "line 2: the label runs over a line break"),
        ('a,label\n1,"x\n2,y\n', "stray separator or quotation mark"),
        ("a,b\n1\x002,3\n", "line 2: a NUL character"),
        (CLEAN.encode("cp1252"), "not UTF-8 text. Save it as 'CSV UTF-8'"),
        (CLEAN.encode("utf-16"), "not UTF-8 text"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_faults_are_named_with_their_place(write, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(write(content))


def test_unreadable_files(write):
    cut_short = write(gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut.csv.gz")
    for path in ["absent.csv", cut_short, write(CLEAN, "plain.csv.gz")]:
        with pytest.raises(InputError, match=f"Cannot read {path}"):
            read_rows(path)


def test_unknown_label_column_lists_the_columns(write):
    with pytest.raises(InputError, match=r"no column 'kind'\. It has 'width', 'height', 'label'"):
        read_rows(write(CLEAN), label_column="kind")


@pytest.mark.parametrize(
    ("limit", "value", "unit"),
    [("MAX_BYTES", 500, "GiB"), ("MAX_COLUMNS", 2, "columns"), ("MAX_CELLS", 50, "cells")],
)
def test_limits_apply_to_the_unpacked_text(write, monkeypatch, limit, value, unit):
    monkeypatch.setattr(sheet, limit, value)
    with pytest.raises(InputError, match=f"past the limit of .* {unit}"):
        read_rows(write(gzip.compress(CLEAN.encode() * 50), "data.csv.gz"))


class TestRowsForAStudent:
    def test_columns_are_matched_by_name(self, write):
        path = write("note,HEIGHT ,kind,Width\nfine,20,,1.5\n,3,x,-2.25\n")
        rows = read_rows_like(path, ["width", "height"], (2,))
        assert rows.x.to_dict("list") == {"width": [1.5, -2.25], "height": [20, 3]}

    def test_exact_names_beat_near_ones(self, write):
        assert read_rows_like(write("T,t\n1,2\n"), ["t", "T"], (2,)).values.tolist() == [[2, 1]]

    def test_one_column_never_stands_for_two(self, write):
        with pytest.raises(InputError, match="lacks columns"):
            read_rows_like(write("T,u\n1,2\n"), ["t", "T"], (2,))

    def test_missing_columns_are_named(self, write):
        with pytest.raises(InputError, match=r"lacks columns .*: 'depth'"):
            read_rows_like(write(CLEAN), ["width", "depth"], (2,))

    def test_named_features_need_a_header(self, write):
        with pytest.raises(InputError, match="Add a header"):
            read_rows_like(write("1.5\t20\n", "data.tsv"), ["width", "height"], (2,))

    def test_without_names_columns_go_by_position(self, write):
        rows = read_rows_like(write(CLEAN), None, (2, 1))
        np.testing.assert_array_equal(rows.x, np.reshape(VALUES, (4, 2, 1)))
        with pytest.raises(InputError, match="2 columns of features, but the student takes 3"):
            read_rows_like(write(CLEAN), None, (3,))
