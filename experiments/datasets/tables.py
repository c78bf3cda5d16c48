"""Two tables of the UCI repository: Adult and Letter."""

import io

import numpy as np
import pandas as pd

from experiments.datasets.archives import read_file
from experiments.datasets.lookup import find
from experiments.datasets.rows import Rows

UCI_URL = "https://archive.ics.uci.edu/static/public"


def load_adult() -> Rows:
    """The training file's 32,561 people, with one-hot categories. Class 1 earns over $50,000."""
    source = find("tables/adult.zip", "tables/adult.data.gz", url=f"{UCI_URL}/2/adult.zip")
    file = io.BytesIO(read_file(source, "adult.data")) if source.suffix == ".zip" else source
    table = pd.read_csv(file, header=None)
    return _rows(table.iloc[:, :-1], table.iloc[:, -1])


def load_letter() -> Rows:
    """20,000 printed capitals, as 16 measurements each. Class 0 is A."""
    url = f"{UCI_URL}/59/letter+recognition.zip"
    source = find("tables/letter.zip", "tables/letter.csv.gz", url=url)
    if source.suffix == ".zip":
        table = pd.read_csv(io.BytesIO(read_file(source, "letter-recognition.data")), header=None)
        return _rows(table.iloc[:, 1:], table.iloc[:, 0])
    table = pd.read_csv(source, index_col=0)
    return _rows(table.iloc[:, :-1], table.iloc[:, -1])


def _rows(columns: pd.DataFrame, labels: pd.Series) -> Rows:
    return Rows(pd.get_dummies(columns).to_numpy(np.float32), pd.factorize(labels, sort=True)[0])
