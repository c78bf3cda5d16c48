"""One of two hosts, which prints what it finds: `python host.py ADDRESS NUMBER`."""

import json
import sys
import warnings

import jax
import numpy as np

import kdjax

Y = np.arange(120) % 4
X = np.random.default_rng(0).normal(size=(120, 4)) + np.eye(4)[Y]
SMALL = {"hidden": 8, "devices": 1}


def fit(seed, patience_seconds):
    from kdjax.checkpoint import hosts

    hosts._MEETING_SECONDS = patience_seconds
    with warnings.catch_warnings(record=True) as said:
        student = kdjax.fit(X, Y, method="supervised", steps=2, seed=seed, **SMALL)
    alone = any("alone" in str(warning.message) for warning in said)
    return {"probs": student.predict_proba(X[:1]).tolist(), "alone": alone}


def pruned():
    grid = {"learning_rate": [1e30, *np.geomspace(1e-4, 3, 26)]}
    options = {"method": "supervised", "steps": 54, "metric": "log_loss", **SMALL}
    return kdjax.sweep(X, Y, grid=grid, prune=3, patience=3, **options).table.to_csv()


def transformed():
    teacher = kdjax.Teacher.from_jax(lambda rows: 3 * rows, outputs="logits")
    grid = {"learning_rate": [0.01, 0.02, 0.03, 0.04]}
    options = {"method": "uhc", "steps": 6, "augment": kdjax.augment.Mixup(), "hidden": 8}
    result = kdjax.sweep(X, Y, teachers=[teacher], grid=grid, devices=2, **options)
    return result.table["train_loss"].tolist()


def budget(queries, sent):
    def teacher(rows):
        sent.append(len(rows))
        return np.eye(4)[rows.argmax(1)]

    options = {"method": "uhc", "steps": 10, "seeds": 2, **SMALL}
    result = kdjax.sweep(X, teachers=[teacher], queries=queries, **options)
    return {"queries": result.queries["teacher 1"], "losses": result.table["train_loss"].tolist()}


if __name__ == "__main__":
    address, number, sent = sys.argv[1], int(sys.argv[2]), []
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    fits = [fit(1, 0.2)] if number == 1 else []
    report = {"fits": [*fits, fit(0, 120)], "pruned": pruned(), "transformed": transformed()}
    report["budgets"] = [budget(queries, sent) for queries in (20, 300)]
    print(json.dumps(report | {"sent": sum(sent)}))
