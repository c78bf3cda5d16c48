"""Loaders for the public data sets of both papers. See docs/datasets.md."""

from experiments.datasets.lookup import cache_dir
from experiments.datasets.mnist import load_mnist
from experiments.datasets.rows import Rows
from experiments.datasets.series import SERIES, load_series, load_ska_teachers

__all__ = ["SERIES", "Rows", "cache_dir", "load_mnist", "load_series", "load_ska_teachers"]
