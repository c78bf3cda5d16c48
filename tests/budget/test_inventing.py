"""A teacher gets invented rows in the form of the user's own."""

import numpy as np
import pandas as pd
import pytest

import kdjax
from tests.plans import planned
from tests.tables import shop_teacher, shops


@pytest.fixture
def invented(counted):
    """The batches that a teacher is sent beside the rows `x`. Nothing is trained."""

    def ask(x, predict=lambda rows: np.full((len(rows), 2), 0.5), **options):
        teacher = counted(predict, (0, 1), check_repeatable=False)
        planned(x, teachers=[teacher], queries=len(x) + 400, **options)
        # A few rows with an index go first, in case the teacher looks them up.
        real = teacher.batches.pop(isinstance(x, pd.DataFrame))
        assert (len(real), teacher.count) == (len(x), 400)
        return teacher.batches

    return ask


@pytest.mark.filterwarnings("ignore:x has missing")
def test_a_table_keeps_its_types_and_values_stay_valid(invented):
    table = shops(80).assign(
        staff=np.arange(80) % 7, floors=pd.array([1, 2, None, 4] * 20, "Int64"), rooms=[2.0, 5] * 40
    )
    new = pd.concat(invented(table, shop_teacher, model="auto"))
    pd.testing.assert_series_equal(new.dtypes, table.dtypes)
    for name in table.columns.drop("floor area"):
        assert set(new[name].dropna()) <= set(table[name].dropna())
    areas = new["floor area"].dropna()
    assert areas.between(*table["floor area"].agg(["min", "max"])).all()
    assert not areas.isin(table["floor area"]).all()
    assert not pd.concat([table.drop_duplicates(), new]).duplicated().any()


def test_one_hot_columns_stay_one_hot(invented):
    rng = np.random.default_rng(0)
    x = np.c_[np.eye(4)[rng.integers(4, size=80)], rng.normal(size=(80, 3))].astype("f4")
    new = np.concatenate(invented(x))
    assert new.dtype == x.dtype
    np.testing.assert_array_equal(np.sort(new[:, :4]), np.tile([0, 0, 0, 1], (400, 1)))


@pytest.mark.parametrize("dropped", [0, 1])
@pytest.mark.parametrize("flag", ["rare", "implied"])
def test_one_hot_columns_beside_a_flag_stay_possible(invented, flag, dropped):
    rng = np.random.default_rng(0)
    kind = np.arange(80) % 4
    hot = pd.get_dummies(kind, prefix="kind").iloc[:, dropped:]
    on = (kind > dropped) & ((rng.random(80) < 0.3) | (flag == "implied"))
    x = pd.concat([pd.DataFrame({"size": rng.normal(size=80), "on": on}), hot], axis="columns")
    ones = pd.concat(invented(x, model="mlp"))[hot.columns].sum(axis="columns")
    assert set(ones) == set(hot.sum(axis="columns"))


def test_a_polars_frame_stays_one(invented):
    polars = pytest.importorskip("polars")
    x = polars.DataFrame({"size": np.linspace(0, 1, 40), "town": ["Lund", "Oslo"] * 20})
    assert polars.concat(invented(x)).schema == x.schema


FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)))
TEXTS = pd.Series(["yes", "no"] * 20)


def afresh(rows, rng):
    return pd.DataFrame(rng.normal(size=rows.shape))


@pytest.mark.parametrize("invent", [None, afresh])
def test_no_invented_row_has_a_real_rows_label(invented, invent):
    labels = pd.concat(invented(FRAME, invent=invent)).index
    assert labels.is_unique and not labels.isin(FRAME.index).any()


def test_the_users_generator_may_keep_its_sources_labels(invented):
    new = pd.concat(
        invented(FRAME, invent=lambda rows, rng: rows + rng.normal(0, 0.01, rows.shape))
    )
    np.testing.assert_allclose(new, FRAME.loc[new.index], atol=0.1)


@pytest.mark.parametrize("queries", [80, 2000])
@pytest.mark.parametrize("texts", [TEXTS, TEXTS.iloc, TEXTS.to_numpy(object)])
def test_a_teacher_that_looks_rows_up_is_refused_before_it_is_paid(counted, texts, queries):
    def look_up(rows):
        return list(texts[rows.index])

    early = counted(list, ["no", "yes"], outputs="labels", preprocess=look_up)
    late = counted(look_up, ["no", "yes"], outputs="labels")
    for teacher in early, late:
        with pytest.raises(kdjax.InputError, match=r"looks rows up by their index.*40 or fewer"):
            planned(FRAME, teachers=[teacher], queries=queries)
    assert (early.count, late.count) == (0, 8)


def waves(count, length):
    phases = np.random.default_rng(0).uniform(0, 6, (count, 1))
    return np.sin(np.linspace(0, 6, length) + phases)


@pytest.mark.parametrize("shape", [(60, 40), (60, 40, 1)])
def test_series_stay_smooth(invented, shape):
    new = np.concatenate(invented(waves(60, 40).reshape(shape), model="auto"))
    assert new.shape[1:] == shape[1:]
    assert abs(new).max() <= 1 and abs(np.diff(new, axis=1)).max() < 0.35
    assert new.std() > 0.5


def test_series_of_unequal_length_come_as_a_list(invented):
    x = [np.c_[wave[: 10 + n % 5], np.ones(10 + n % 5)] for n, wave in enumerate(waves(60, 14))]
    new = [row for batch in invented(x) for row in batch]
    assert {row.shape for row in new} == {row.shape for row in x}
    assert all((row[:, 1] == 1).all() for row in new)  # No padding leaks in.


@pytest.mark.parametrize("shape", [(60, 12, 12), (60, 12, 12, 1), (60, 144)])
def test_images_keep_their_type_and_move(invented, shape):
    sizes = np.random.default_rng(0).uniform(4, 12, (60, 2, 1, 1))
    distances = (np.indices((12, 12)) - 5.5) ** 2
    x = (255 * np.exp(-(distances / sizes).sum(1))).astype("u1").reshape(shape)
    new = np.concatenate(invented(x, model="auto"))
    assert (new.dtype, new.shape[1:]) == (x.dtype, shape[1:])
    centres = np.average(np.indices((400, 12, 12))[1], (1, 2), new.reshape(400, 12, 12))
    assert 0.2 < centres.std() < 2


def test_tokens_are_copied_and_never_mixed(invented):
    x = np.random.default_rng(0).integers(1, 9, (60, 6)) * 100
    new = np.concatenate(invented(x, scale=False, model="mlp"))
    assert new.dtype == x.dtype and np.isin(new, x).all()
