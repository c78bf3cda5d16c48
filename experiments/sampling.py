"""Stratified samples of rows."""

from typing import NamedTuple

import numpy as np
from sklearn.model_selection import train_test_split


class Cut(NamedTuple):
    """Row indices."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def cut(y: np.ndarray, groups: np.ndarray, shares: tuple[float, float, float], seed: int) -> Cut:
    """Stratified parts of about these `shares` of the groups, which are kept whole."""
    firsts = np.unique(groups, return_index=True)[1]
    sizes = [round(len(firsts) * share / sum(shares)) for share in shares]
    rest, test = split_off(firsts, y, sizes[2], seed)
    train, validation = split_off(rest, y, sizes[1], seed)
    return Cut(
        *(np.flatnonzero(np.isin(groups, groups[rows])) for rows in (train, validation, test))
    )


def split_off(
    rows: np.ndarray, y: np.ndarray, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """`rows` as the rest and a stratified sample of `count`."""
    rest, sample = train_test_split(rows, test_size=count, stratify=y[rows], random_state=seed)
    return rest, sample


def few_labels(rows: np.ndarray, y: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A stratified sample of `count` of `rows`, enlarged if need be to hold every class."""
    rows = np.random.default_rng(seed).permutation(rows)
    _, inverse, sizes = np.unique(y[rows], return_inverse=True, return_counts=True)
    rank = np.empty(len(rows))
    for label, size in enumerate(sizes):
        # A class's first row comes before all others, and the rest are evenly spread.
        rank[inverse == label] = np.r_[0, (np.arange(1, size) + 0.5) / size]
    return np.sort(rows[np.argsort(rank, kind="stable")[: max(count, len(sizes))]])
