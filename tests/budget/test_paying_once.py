"""Through any fits, kills and added rows, each answer is paid for once and reaches its own row."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import kdjax
from kdjax.sweeping.plan import with_runs

FITS = st.fixed_dictionaries(
    {
        "change": st.sampled_from([None, "rows", "twins", "gap", "order"]),
        "queries": st.sampled_from([None, 5, 60]),
        "stores": st.sampled_from([["cache"], ["checkpoint"], ["cache", "checkpoint"]]),
        "kills": st.lists(st.integers(0, 7), max_size=2),
    }
)


class Killed(BaseException):
    """Like a signal, it is no `Exception`."""


def changed(x, change):
    labels = len(x) + np.arange(3)
    new = {
        "rows": pd.DataFrame({"a": labels / 64, "n": labels % 3}, labels),
        "twins": x.iloc[:3].set_axis(labels),
        "gap": pd.DataFrame({"a": labels / 64, "n": np.nan}, labels),
    }
    return x.iloc[::-1, ::-1] if change == "order" else pd.concat([x, new.get(change)])


class Paid:
    """Teachers that fail the test if they are sent what one of the fit's `stores` has."""

    def __init__(self, folder, looks_up):
        self.folder, self.looks_up, self.stored = folder, looks_up, {}

    def truth(self, number, a, labels):
        share = (np.asarray(a, float) + number / 4 + (labels / 128 if self.looks_up else 0)) / 2
        return np.c_[share, 1 - share]

    def teacher(self, number, stores, merges_twins):
        def predict(rows):
            if not self.calls_left:
                raise Killed
            self.calls_left -= 1
            labels = rows["text"].to_numpy() if self.looks_up else rows.index
            cells = list(rows[["a", "n"]].fillna(-1).astype(float).itertuples(index=False))
            keys = list(zip(cells, labels, strict=True))
            keys = cells if merges_twins and not self.looks_up else keys
            assert len(set(keys)) == len(keys)
            for store in stores:
                known = self.stored.setdefault((number, store), set())
                assert not known & set(keys)
                known.update(keys)
            return self.truth(number, rows["a"], labels)

        return kdjax.Teacher(
            predict,
            [0, 1],
            name=f"paid {number}",
            preprocess=(lambda rows: rows.assign(text=rows.index + 0)) if self.looks_up else None,
            cache=self.folder if "cache" in stores else None,
            batch_size=4,
            check_repeatable=False,
        )

    def fit(self, x, queries, stores, calls):
        """The plan as training would begin, or None if it was killed after so many `calls`."""

        def stop(*args):
            plans.append(with_runs(*args))
            raise Killed

        # A checkpoint is of one table and one budget.
        name = f"{len(x)} {list(x.index[:2])} {list(x)} {queries} {stores}"
        folder = self.folder / name if "checkpoint" in stores else None
        stores = [folder if store == "checkpoint" else store for store in stores]
        teachers = [self.teacher(n, stores, queries or "cache" in stores) for n in (0, 1)]
        plans, self.calls_left = [], calls
        with mock.patch("kdjax.api.with_runs", stop), contextlib.suppress(Killed):
            kdjax.fit(x, teachers=teachers, queries=queries, checkpoint_dir=folder, model="mlp")
        return plans[0] if plans else None


@pytest.mark.filterwarnings("ignore:The teachers' earlier|Calls that failed|x has missing")
@settings(
    max_examples=12,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.booleans(), st.lists(FITS, min_size=2, max_size=4))
def test_each_answer_is_paid_for_once_and_reaches_its_row(no_pilot, looks_up, fits):
    x = pd.DataFrame({"a": np.arange(16) / 64, "n": np.arange(16) % 3})
    with tempfile.TemporaryDirectory() as folder:
        paid, counted = Paid(Path(folder), looks_up), set()
        for fit in fits:
            x = changed(x, fit["change"])
            # A teacher that looks rows up takes no invented ones.
            queries = min(fit["queries"], len(x)) if looks_up and fit["queries"] else fit["queries"]
            for calls in (*fit["kills"], -1):
                plan = paid.fit(x, queries, fit["stores"], calls)
            if queries and fit["kills"] and "checkpoint" in fit["stores"]:
                counted.add(queries)  # A call that was cut off has used up some of the budget.

            a = np.asarray(plan.dataset.all_rows.values)[:, list(x).index("a")]
            a = a - a[0] + x["a"].iloc[0]  # A table is read from an origin.
            labels = np.resize(x.index, len(a))
            for number, probs in enumerate(plan.answers.own()):
                answered, truth = probs.any(1), paid.truth(number, a, labels)
                np.testing.assert_allclose(probs[answered], truth[answered], atol=1e-6)
                if queries not in counted:
                    assert answered.sum() >= (queries or len(x))
            assert max(plan.queries.sent.values()) <= (queries or len(x))
