"""Sentence embeddings of three sets of texts, with what rules or zero-shot models say of them."""

from typing import Literal

import numpy as np

from experiments.datasets.lookup import find
from experiments.datasets.rows import Rows

_ORIGIN = "the texts that docs/datasets.md names, prepared as it says,"


def load_ruled_text(name: Literal["youtube", "trec"]) -> tuple[Rows, Rows, np.ndarray]:
    """The training rows, the test rows, and the rules' votes on both: -1 where one abstains."""
    with np.load(find(f"text/{name}.npz", origin=_ORIGIN), allow_pickle=False) as file:
        train, test = (_rows(file[f"x{part}"], file[f"y{part}"]) for part in ("", "_test"))
        return train, test, np.concatenate([file["votes"], file["votes_test"]])


def load_ag_news() -> tuple[Rows, list[np.ndarray]]:
    """3,000 articles in four topics, and three zero-shot models' probabilities for them."""
    with np.load(find("text/ag_news.npz", origin=_ORIGIN), allow_pickle=False) as file:
        answers = [file[name] for name in ("cosine", "flan_small", "flan_base")]
        return _rows(file["x"], file["y"]), answers


def _rows(x: np.ndarray, y: np.ndarray) -> Rows:
    return Rows(x.astype(np.float32), y.astype(np.int64))
