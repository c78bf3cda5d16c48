"""A single cell is read by a quicker way than a column, and must come out the same."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from kdjax.problem import cells

DAY = datetime.datetime(2024, 1, 31, 12, 30)
COLUMNS = [
    pd.Series([" a", "NA", None]),
    pd.Series([0.1, 2, None], dtype="float32"),
    pd.Series([0.1, 2, None], dtype="Float32"),
    pd.Series([7, 2**60, None], dtype="Int64"),
    pd.Series([True, False, True]),
    pd.Series([b"a", Decimal("1.50"), np.float32(0.1), DAY, pd.NA], dtype=object),
    pd.Series([DAY, None]),
    pd.Series([DAY, None]).dt.tz_localize("Asia/Tokyo"),
    pd.Series([datetime.timedelta(seconds=90), None]),
    pd.Series(["a", None], dtype=pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
]


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.dtype))
def test_a_cell_has_the_same_text_alone_as_in_its_column(column, declared):
    if declared and not cells.is_declared(column):
        column = column.astype("category")
    places, text = cells.distinct(column)
    for row, place in enumerate(places):
        (own_place,), own_text = cells.distinct(column.iloc[[row]])
        assert own_text[own_place] == text[place]


@pytest.mark.parametrize(
    "dtype", ["M8[s]", "M8[ns]", "object", "str", pd.ArrowDtype(pa.timestamp("ms"))], ids=str
)
def test_a_date_has_the_same_seconds_in_every_type(dtype):
    dates = pd.Series([DAY]).astype(dtype)
    expected = DAY.replace(tzinfo=datetime.UTC).timestamp()
    assert cells.as_seconds(dates, str, None).tolist() == [expected]
    if dates.dtype.kind == "M":
        in_tokyo = dates.dt.tz_localize("Asia/Tokyo").reindex([0, 1])
        found = cells.as_seconds(in_tokyo, str, None)
        np.testing.assert_array_equal(found, [expected - 9 * 3600, np.nan])
