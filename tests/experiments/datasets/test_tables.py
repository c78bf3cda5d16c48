import zipfile

import numpy as np

from experiments.datasets import load_adult, load_ag_news, load_letter, load_ruled_text


def test_the_publishers_zip_files_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("KDJAX_DATA", str(tmp_path))
    (tmp_path / "tables").mkdir()
    with zipfile.ZipFile(tmp_path / "tables/letter.zip", "w") as archive:
        archive.writestr("letter-recognition.data", "T,2,8\nA,5,12\n")
    with zipfile.ZipFile(tmp_path / "tables/adult.zip", "w") as archive:
        archive.writestr("adult.data", "39, State-gov, >50K\n50, ?, <=50K\n\n")
    assert [part.tolist() for part in load_letter()] == [[[2, 8], [5, 12]], [1, 0]]
    assert [part.tolist() for part in load_adult()] == [[[39, 0, 1], [50, 1, 0]], [1, 0]]


def test_the_real_tables_and_texts_have_their_published_sizes(data_dir):
    assert np.bincount(load_adult().y).tolist() == [24720, 7841]
    assert load_letter().x.shape == (20000, 16)
    train, test, votes = load_ruled_text("trec")
    assert len(test.y) == 500 and votes.shape == (len(train.y) + 500, 68)
    assert [probs.shape for probs in load_ag_news()[1]] == [(3000, 4)] * 3
