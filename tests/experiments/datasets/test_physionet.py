import shutil

import numpy as np
import pytest

from experiments.datasets import load_physionet2012, physionet
from kdjax.errors import InputError

RECORDS = {
    11: "00:00,Age,54\n00:00,Gender,0\n00:00,Height,-1\n00:00,ICUType,2\n00:07,HR,73\n"
    "01:00,HR,77\n01:01,HR,0\n02:30,pH,7.25\n02:40,pH,735\n03:00,,1.9\n48:00,HR,99\n",
    12: "00:00,Age,80\n00:00,Gender,-1\n00:00,Height,180\n00:00,ICUType,4\n",
}


@pytest.fixture
def published(publisher, tmp_path):
    (tmp_path / "set-a").mkdir()
    for number, lines in RECORDS.items():
        header = f"Time,Parameter,Value\n00:00,RecordID,{number}\n"
        (tmp_path / f"set-a/{number}.txt").write_text(header + lines)
    shutil.make_archive(publisher.folder / "set-a", "gztar", tmp_path, "set-a")
    (publisher.folder / "Outcomes-a.txt").write_text("RecordID,In-hospital_death\n12,1\n11,0\n")
    return publisher.folder


def column(stays, name):
    return stays.x[..., stays.columns.tolist().index(name)]


def test_records_become_hourly_rows(published):
    stays = load_physionet2012("a")
    assert stays.x.shape == (2, 48, 80)
    assert (stays.stay.tolist(), stays.y.tolist()) == ([11, 12], [0, 1])
    assert (stays.kind.tolist(), stays.target.tolist()) == ([2, 4], [True, False])
    assert not {"ICUType", "RecordID"} & set(stays.columns)
    assert column(stays, "HR").tolist() == [[77] * 47 + [99], [86] * 48]
    assert np.argwhere(column(stays, "HR measured")).tolist() == [[0, 0], [0, 47]]
    assert column(stays, "pH")[0, 1:4].tolist() == pytest.approx([7.4, 7.25, 7.25])
    descriptors = [column(stays, name)[:, -1].tolist() for name in ("Age", "Gender", "Height")]
    assert descriptors == [[54, 80], [0, 0.5], [170, 180]]


def test_second_load_comes_from_the_cache(published, monkeypatch):
    assert load_physionet2012("a", limit=1).stay.tolist() == [11]
    first = load_physionet2012("a")
    assert len(first.x) == 2
    monkeypatch.delattr(physionet, "discretise")
    np.testing.assert_equal(load_physionet2012("a"), first)


def test_stay_without_an_outcome_is_named(published):
    (published / "Outcomes-a.txt").write_text("RecordID,In-hospital_death\n11,0\n")
    with pytest.raises(InputError, match="no outcome for record 12"):
        load_physionet2012("a")


def test_real_first_stay(data_dir):
    stays = load_physionet2012("a", limit=20)
    assert (stays.stay[0], stays.kind[0], stays.y[0]) == (132539, 4, 0)
    assert column(stays, "Age")[0, 0] == 54
    assert column(stays, "HR")[0, :3].tolist() == [77, 60, 62]
