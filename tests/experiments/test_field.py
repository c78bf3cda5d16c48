"""What decides whether the field's figures can be trusted."""

import numpy as np
import pandas as pd

from experiments.field import contenders, results, tasks

Y = np.arange(400) % 4
SAID = np.where(np.arange(400) % 5 == 0, (Y + 1) % 4, Y)
TASK = tasks.Task(np.zeros((400, 1)), Y, 300, [(np.eye(4)[SAID], np.arange(4))])


def test_the_tasks_set_aside_share_no_data_set_with_development():
    seen, unseen = (
        {n.split(",")[0] for n in part} for part in (tasks.DEVELOPMENT, tasks.SET_ASIDE)
    )
    assert unseen and not seen & unseen


def test_each_regime_labels_the_pool_as_its_name_says():
    drawn = [contenders.labels(TASK, regime, 0) for regime in contenders.REGIMES[tasks.VARIED]]
    assert [len(set(rows)) for rows, _ in drawn] == [0, 10, 100, 300, 10, 100]
    assert [np.sum(Y[rows] != given) for rows, given in drawn] == [0, 0, 0, 0, 0, 20]
    assert max(rows.max(initial=0) for rows, _ in drawn) < TASK.pool
    rows, given = contenders.labels(TASK, contenders.CORRECTIONS, 0)
    assert (SAID[rows] != given).all()


def test_the_lead_is_over_the_best_baselines_mean():
    scores = {"auto": [0.7, 0.8], "vote": [0.5, 0.9], "uhc": [0.6, 0.6], contenders.TEACHERS: [1]}
    runs = pd.DataFrame(
        {"regime": "10", "method": method, "accuracy": accuracy}
        for method, by_seed in scores.items()
        for accuracy in by_seed
    ).assign(part="a", kind="b", task="c", log_loss=1.0)
    (cell,) = results.leads(results.summarise(runs)).itertuples()
    assert (cell.by, round(cell.lead)) == ("vote", 5)
