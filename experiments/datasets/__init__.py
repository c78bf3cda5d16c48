"""Loaders for the public data sets of the experiments. See docs/datasets.md."""

from experiments.datasets.hapt import Windows, load_hapt
from experiments.datasets.lookup import cache_dir
from experiments.datasets.mimic import load_mimic
from experiments.datasets.mnist import load_fashion_mnist, load_mnist
from experiments.datasets.office31 import (
    DOMAINS,
    Office31,
    load_office31,
    office31_features,
    prepare_images,
)
from experiments.datasets.physionet import load_physionet2012
from experiments.datasets.rows import Rows
from experiments.datasets.series import SERIES, load_series, load_ska_teachers, load_ucr
from experiments.datasets.stays import Stays
from experiments.datasets.tables import load_adult, load_letter
from experiments.datasets.text import load_ag_news, load_ruled_text

__all__ = [
    "DOMAINS",
    "SERIES",
    "Office31",
    "Rows",
    "Stays",
    "Windows",
    "cache_dir",
    "load_adult",
    "load_ag_news",
    "load_fashion_mnist",
    "load_hapt",
    "load_letter",
    "load_mimic",
    "load_mnist",
    "load_office31",
    "load_physionet2012",
    "load_ruled_text",
    "load_series",
    "load_ska_teachers",
    "load_ucr",
    "office31_features",
    "prepare_images",
]
