"""Intensive-care stays, and the hourly discretiser of Harutyunyan et al. (2019)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kdjax.errors import InputError

HOURS = 48
_TOLERANCE = 1e-6  # In hours.


class Stays(NamedTuple):
    """The first 48 hours of each stay, and whether the patient died in hospital."""

    x: np.ndarray  # float32 [stays, 48, columns], unscaled.
    y: np.ndarray  # 1 for a death.
    stay: np.ndarray  # The stay's file name or record number.
    kind: np.ndarray  # The type of admission, or of unit, which decides the domain.
    target: np.ndarray  # True in the target domain.
    groups: np.ndarray  # Equal for one patient's stays, where the data says whose they are.
    part: np.ndarray  # The publisher's own division.
    columns: np.ndarray  # A name for each column of `x`.
    continuous: np.ndarray  # True for the columns to scale. The others hold 0 or 1.


class Channel(NamedTuple):
    """A measured quantity. With `categories` it takes one column for each, and else one in all."""

    name: str
    normal: float | str
    categories: tuple[str, ...] = ()


def discretise(
    hours: np.ndarray, names: np.ndarray, values: np.ndarray, channels: Sequence[Channel]
) -> np.ndarray:
    """One stay's readings, each a time, a channel's name and a value, as `[48, columns]`.

    The last reading of an hour wins, and holds until the next. Before the first, a channel has its
    normal value, so nothing comes from the future or from other stays. The values are followed
    by a flag for each channel, set in the hours when it was read. Readings of other names or
    outside the 48 hours are ignored.
    """
    index = {channel.name: i for i, channel in enumerate(channels)}
    # A reading on the hour belongs to the hour that it ends, so 48:00 is in the last bin.
    bins = (hours - _TOLERANCE).astype(int)
    grid = np.full((HOURS, len(channels)), np.nan)
    for row in np.argsort(hours, kind="stable"):
        if names[row] in index and hours[row] > -_TOLERANCE and bins[row] < HOURS:
            i = index[names[row]]
            grid[bins[row], i] = _as_number(values[row], channels[i])

    normal = [_as_number(channel.normal, channel) for channel in channels]
    filled = pd.DataFrame(np.vstack([normal, grid])).ffill().to_numpy()[1:]
    blocks = [
        np.eye(len(channel.categories))[column.astype(int)] if channel.categories else column
        for channel, column in zip(channels, filled.T, strict=True)
    ]
    return np.column_stack([*blocks, ~np.isnan(grid)]).astype(np.float32)


def describe_columns(channels: Sequence[Channel]) -> tuple[np.ndarray, np.ndarray]:
    """The names of the columns that `discretise` gives, and which of them are continuous."""
    names = []
    for name, _, categories in channels:
        names += [f"{name}={category}" for category in categories] or [name]
    names += [f"{channel.name} measured" for channel in channels]
    return np.array(names), np.isin(names, [channel.name for channel in channels])


def _as_number(value: float | str, channel: Channel) -> float:
    """A continuous value itself, or a category's position."""
    try:
        return channel.categories.index(value) if channel.categories else float(value)
    except ValueError:
        raise InputError(f"{value!r} is not a value of {channel.name}.") from None
