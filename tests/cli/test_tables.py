"""Raw tables on the command line."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kdjax
from kdjax.cli.options import parse_class_map
from tests.plans import stopped_before_training
from tests.tables import shop_teacher, shops

COLUMNS = "--columns age,work,sex,label"
CENSUS = "39, State-gov, Male, <=50K\n50, ?, Female, >50K\n38, Private, Male, <=50K\n"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", pytest.param("parquet", marks=pytest.mark.slow)])
def test_from_a_teacher_of_the_raw_table_to_predictions(kdjax_command, suffix):
    for name, table in {
        "old": shops(200),
        "new": shops(200, seed=1).replace("Lund", "Rome"),
    }.items():
        getattr(table, f"to_{suffix}")(f"{name}.{suffix}")
    teacher = "--teacher tests.tables:shop_teacher:classes=bad,good"
    run = kdjax_command(f"fit old.{suffix} {teacher} --steps 150 --learning-rate 0.03 --out s")
    assert "200 rows, 5 features (categories: town; dates: opened; missing values: " in run.err

    run = kdjax_command(f"predict s new.{suffix}")
    assert f"unseen categories in {(table['town'] == 'Rome').sum()} of its cells" in run.err
    good, known = pd.read_csv(io.StringIO(run.out))["good"], table["town"].to_numpy() != "Rome"
    assert np.mean(good.round()[known] == shop_teacher(table).argmax(1)[known]) > 0.9
    with pytest.warns(UserWarning, match="unseen"):
        np.testing.assert_allclose(kdjax.load("s").predict_proba(table)[:, 1], good, atol=1e-5)


@pytest.mark.parametrize("command", ["fit", "sweep"])
def test_files_in_the_style_of_the_adult_census(kdjax_command, command):
    Path("a.data").write_text(CENSUS)
    Path("a.test").write_text("|1x3 Cross validator\n" + CENSUS.replace("\n", ".\n"))
    line = f"{command} a.data --validation a.test --out s"
    assert "name the 4 columns in order with --columns" in kdjax_command(line).err
    with stopped_before_training() as plans:
        pytest.fail(
            kdjax_command(f"{line} {COLUMNS} --ignore-column sex --category-column age").err
        )
    dataset = plans[0].dataset
    assert dataset.classes.names == ("<=50K", ">50K")
    assert dataset.x.to_dict("list") == {"age": [39, 50, 38], "work": ["State-gov", "?", "Private"]}
    assert dataset.encoder.table.sizes == (3, 3)
    assert dataset.validation[1].tolist() == ["<=50K", ">50K", "<=50K"]


def test_class_names_may_hold_an_equals_sign():
    renames = parse_class_map(["<=50K.=<=50K", "a<=b", "x=y=z"])
    assert renames == {"<=50K.": "<=50K", "a<": "b", "x=y": "z"}


def test_remedies_are_named_as_flags(kdjax_command):
    Path("a.csv").write_text("prune=,label\n" + "".join(f"p{n},{n % 2}\n" for n in range(20)))
    error = kdjax_command("fit a.csv --out s").err
    assert all(flag in error for flag in ("--id-column", "--ignore-column", "--category-column"))
    assert "column 'prune='" in error, "the user's own text is left as it is"
    with pytest.raises(kdjax.InputError, match=r"set_index.*drop.*astype"):
        kdjax.fit(pd.read_csv("a.csv"), [0, 1] * 10)


def test_no_scale_leaves_the_values_alone(kdjax_command):
    Path("a.csv").write_text("a,label\n100,x\n300,y\n")
    with stopped_before_training() as plans:
        kdjax_command("fit a.csv --no-scale --out s")
    problem = plans[0].runs[0].problem
    assert problem.scaling(problem.x).tolist() == [[100], [300]]
