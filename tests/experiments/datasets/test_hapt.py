import shutil

import numpy as np
import pytest

from experiments.datasets import load_hapt, load_series
from kdjax.errors import InputError

# Experiment, person, activity, first sample and last. Activity 7 is a transition.
LABELS = "1 1 5 11 202\n1 1 7 203 400\n1 1 4 401 527\n3 2 6 1 191\n"


def signals(experiment):
    """A value tells its experiment, sample and channel."""
    return 1000 * experiment + np.arange(1, 528)[:, None] + np.arange(6) / 8


def write_raw(folder):
    folder.mkdir(parents=True)
    (folder / "labels.txt").write_text(LABELS)
    for experiment, person in (1, 1), (3, 2):
        acc, gyro = np.hsplit(signals(experiment), 2)
        np.savetxt(folder / f"acc_exp0{experiment}_user0{person}.txt", acc)
        np.savetxt(folder / f"gyro_exp0{experiment}_user0{person}.txt", gyro)
    return folder


@pytest.mark.parametrize("form", ["folder", "download", "packed"])
def test_windows_stay_within_a_bout(local, publisher, tmp_path, form):
    if form == "folder":
        write_raw(local / "hapt/RawData")
    elif form == "download":
        raw = write_raw(tmp_path / "unpacked/RawData")
        (raw.parent / "activity_labels.txt").write_text("1 WALKING\n")
        shutil.make_archive(publisher.folder / "hapt", "zip", raw.parent)
    else:
        (local / "hapt").mkdir()
        np.savez(
            local / "hapt/recordings.npz",
            signals=np.concatenate([signals(1)[10:202], signals(1)[400:], signals(3)[:191]]),
            length=[192, 127, 191],
            activity=[5, 4, 6],
            person=[1, 1, 2],
        )
    train, test = load_hapt()
    expected = np.float32([signals(1)[10:138], signals(1)[74:202]])
    np.testing.assert_array_equal(train.x, expected, strict=True)
    np.testing.assert_array_equal(test.x, [signals(3)[:128]])
    assert (train.y.tolist(), train.people.tolist()) == ([5, 5], [1, 1])
    assert (test.y.tolist(), test.people.tolist()) == ([6], [2])


def test_a_recording_that_is_cut_short_or_missing_is_named(local):
    recording = write_raw(local / "hapt/RawData") / "gyro_exp03_user02.txt"
    recording.write_text("0 0 0\n" * 190)
    with pytest.raises(InputError, match=r"gyro_exp03_user02\.txt .* before sample 191"):
        load_hapt()
    recording.unlink()
    with pytest.raises(InputError, match=r"lacks gyro_exp03_user02\.txt"):
        load_hapt()


def test_the_recordings_are_never_taken_for_the_features(local):
    write_raw(local / "hapt/RawData")
    with pytest.raises(InputError, match=r"har/har\.zip was not found"):
        load_series("HAR")


def test_the_real_recordings_divide_by_person(data_dir):
    train, test = load_hapt()
    assert (train.x.shape, test.x.shape) == ((7415, 128, 6), (2996, 128, 6))
    assert (len(set(train.people)), len(set(test.people) - set(train.people))) == (21, 9)
    assert set(train.y) == set(test.y) == set(range(1, 7))
