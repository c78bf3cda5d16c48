import pandas as pd

from experiments import records


def test_a_rerun_replaces_its_rows_where_they_stood(tmp_path):
    path = tmp_path / "results.csv"
    records.update(pd.DataFrame({"method": list("bbac"), "value": range(4)}), path, ["method"])
    kept = records.update(pd.DataFrame({"method": list("db"), "value": [8, 9]}), path, ["method"])
    assert kept.to_numpy().tolist() == [["b", 9], ["a", 2], ["c", 3], ["d", 8]]
    assert pd.read_csv(path).equals(kept)
