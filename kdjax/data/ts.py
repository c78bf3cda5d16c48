"""The `.ts` format of the UCR and UEA archives: `@` tags, then a series a line.

Commas separate a series' steps, and colons its channels and its label. `?` is a gap.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from kdjax.data.arrays import check_size, check_values
from kdjax.data.classes import clean_labels
from kdjax.data.rows import Rows
from kdjax.data.sheet import read_text
from kdjax.errors import InputError


def read_ts(path: Path, *, keep_gaps: bool = False) -> Rows:
    """Reads series of shape `[steps]`, or `[steps, channels]` if they have several."""
    numbered = enumerate(map(str.strip, read_text(path).split("\n")), start=1)
    lines = ((number, line) for number, line in numbered if line and line[0] not in "#%")
    tags = _tags(path, lines)
    length = tags.get("serieslength") if tags.get("equallength") == "true" else None

    series: list[np.ndarray] = []
    labels = {}
    for number, line in lines:
        where, channels = f"{path}, line {number}", line.split(":")
        labels[number] = channels.pop().strip() if tags.get("classlabel") == "true" else ""
        if not channels or (series and len(channels) != series[0].shape[1]):
            raise InputError(
                f"{where}: a channel or the label is missing or extra. Every line needs the same "
                "number of colons; leave the label empty where there is none."
            )
        series.append(_series(where, channels, keep_gaps))
        if length and str(len(series[-1])) != length:
            raise InputError(
                f"{where}: {len(series[-1])} steps, but @seriesLength is {length}. "
                "Correct the line, or write @equalLength false."
            )
    if not series:
        raise InputError(f"{path} has no series after @data.")

    lengths = set(map(len, series))
    check_size(path, 4 * len(series) * max(lengths) * series[0].shape[1], "Cut the longest series")
    if series[0].shape[1] == 1:
        series = [steps[:, 0] for steps in series]
    names = clean_labels(path, pd.Series(labels, dtype="string").replace("", pd.NA))
    return Rows(path, series if len(lengths) > 1 else np.stack(series), names, is_series=True)


def _tags(path: Path, lines: Iterator[tuple[int, str]]) -> dict[str, str]:
    """Takes the lines up to `@data`, and returns the first word of each tag."""
    tags = {}
    for _, line in lines:
        tag, value, *_ = *line.lower().split(), ""
        if tag == "@data":
            break
        tags[tag.removeprefix("@")] = value
    else:
        raise InputError(f"{path} has no line @data, which comes before the series of a .ts file.")
    if tags.get("timestamps") == "true":
        raise InputError(f"{path} has time stamps. Resample it to even steps, and save it without.")
    if tags.get("targetlabel") == "true":
        raise InputError(f"{path} has regression targets. kdjax needs classes: @classLabel true.")
    return tags


def _series(where: str, channels: list[str], keep_gaps: bool) -> np.ndarray:
    cells = [channel.replace("?", "nan").split(",") for channel in channels]
    if len(lengths := set(map(len, cells))) > 1:
        raise InputError(
            f"{where}: the channels have {min(lengths)} to {max(lengths)} steps. "
            "Give them one length, with ? for a gap."
        )
    try:
        values = np.array(cells, np.float64).T
    except ValueError as error:
        raise InputError(f"{where}: {str(error)[:80]}. Write 1234.5, or ? for a gap.") from error
    check_values(
        values, lambda at: f"{where}, channel {at[1] + 1}, step {at[0] + 1}", keep_gaps=keep_gaps
    )
    return values.astype(np.float32)
