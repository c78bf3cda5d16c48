import numpy as np
import pytest

from kdjax import InputError, Teacher
from kdjax.problem.rows import as_rows
from tests.plans import planned

GAPS = np.array([[np.nan, 1, np.nan, np.nan, 7, np.nan], [0, 1, 2, 3, np.nan, 5]], np.float32)
FILLED = np.array([[1, 1, 3, 5, 7, 7], [0, 1, 2, 3, 4, 5]])


def test_gaps_are_lines_and_ends_are_held_in_each_channel():
    np.testing.assert_array_equal(as_rows(GAPS, fill="interpolate").values, FILLED)
    np.testing.assert_array_equal(as_rows(GAPS.T[None], fill="interpolate").values[0], FILLED.T)
    assert np.isnan(GAPS).sum() == 5


def test_padding_is_no_value_to_draw_a_line_to():
    rows = as_rows([[2, np.nan], [1, np.nan, 3]], fill="interpolate")
    assert rows.values.tolist() == [[2, 2, 0], [1, 2, 3]]


@pytest.mark.parametrize("row", [[np.nan] * 3, [1, np.nan, np.inf]])
def test_what_cannot_be_filled_is_an_error(row):
    with pytest.raises(InputError, match="row 1") as error:
        as_rows([[1, np.nan, 3], row], fill="interpolate")
    assert error.value.row == 1


def test_an_unknown_fill():
    with pytest.raises(InputError, match="fill must be"):
        as_rows(FILLED, fill="mean")


def test_teachers_get_the_rows_as_given():
    def predict(rows):
        np.testing.assert_array_equal(rows, GAPS)
        return np.eye(2)

    options = {"model": "lstm", "fill": "interpolate", "validation": (GAPS, [0, 1])}
    plan = planned(GAPS, teachers=Teacher(predict), **options)
    np.testing.assert_array_equal(plan.dataset.all_rows.values, [*FILLED, *FILLED])
