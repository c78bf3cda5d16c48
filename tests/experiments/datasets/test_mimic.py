import shutil

import numpy as np
import pytest

from experiments.datasets import load_mimic
from experiments.datasets.mimic import CHANNELS
from kdjax.errors import InputError

TASK = "in-hospital-mortality"


def timeseries(pulse):
    cells = {"Heart Rate": str(pulse), "Glascow coma scale eye opening": "None"}
    names = [channel.name for channel in CHANNELS]
    return f"Hours,{','.join(names)}\n1.5,{','.join(cells.get(name, '') for name in names)}\n"


@pytest.fixture
def benchmark(local):
    files = {
        "all_stays.csv": (
            "SUBJECT_ID,HADM_ID,INTIME\n7,72,2102-01-01\n9,91,2100-01-01\n7,71,2101-01-01\n"
        ),
        "ADMISSIONS.csv": "hadm_id,admission_type\n71,ELECTIVE\n72,EMERGENCY\n91,URGENT\n",
        f"{TASK}/train/listfile.csv": (
            "stay,y_true\n7_episode2_timeseries.csv,1\n7_episode1_timeseries.csv,0\n"
        ),
        f"{TASK}/test/listfile.csv": "stay,y_true\n9_episode1_timeseries.csv,0\n",
        f"{TASK}/val_listfile.csv": "stay,y_true\n7_episode1_timeseries.csv,0\n",
        f"{TASK}/train/7_episode1_timeseries.csv": timeseries(71),
        f"{TASK}/train/7_episode2_timeseries.csv": timeseries(72),
        f"{TASK}/test/9_episode1_timeseries.csv": timeseries(91),
    }
    for name, content in files.items():
        path = local / "mimic3" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return local / "mimic3"


@pytest.mark.parametrize("form", ["look-up", "folder", "archive"])
def test_stays_meet_their_admissions_and_parts(benchmark, tmp_path, form):
    archive = shutil.make_archive(tmp_path / "copy", "gztar", benchmark.parent)
    stays = load_mimic({"look-up": None, "folder": benchmark, "archive": archive}[form])
    assert stays.x.shape == (3, 48, 76)
    assert stays.x[:, :2, 50].tolist() == [[86, 72], [86, 71], [86, 91]]
    assert stays.x[0, :2, 4:12].argmax(axis=1).tolist() == [3, 4]
    assert stays.y.tolist() == [1, 0, 0]
    assert stays.kind.tolist() == ["EMERGENCY", "ELECTIVE", "URGENT"]
    assert stays.target.tolist() == [False, True, False]
    assert stays.groups.tolist() == [7, 7, 9]
    assert stays.part.tolist() == ["train", "val", "test"]
    assert np.flatnonzero(stays.continuous).tolist() == [2, 3, *range(49, 59)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ADMISSIONS.csv", None, "lacks ADMISSIONS.csv"),
        ("ADMISSIONS.csv", "HADM_ID\n71\n", "no column ADMISSION_TYPE"),
        ("ADMISSIONS.csv", "HADM_ID,ADMISSION_TYPE\n71,URGENT\n", "no admission for 7_episode2"),
        (f"{TASK}/test/9_episode1_timeseries.csv", timeseries("fast"), "9_episode1.*'fast'"),
    ],
    ids=["file", "column", "admission", "value"],
)
def test_faults_are_named(benchmark, name, content, message):
    (benchmark / name).unlink()
    if content:
        (benchmark / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_mimic()


def test_demo_equals_the_benchmarks_own_output(data_dir):
    stays = load_mimic(demo=True)
    with np.load(data_dir / "mimic3-demo/expected.npz") as expected:
        for field in ("x", "y", "stay"):
            np.testing.assert_array_equal(getattr(stays, field), expected[field], strict=True)
