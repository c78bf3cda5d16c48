"""Elements, tables and line charts as HTML, in which users' text stays text."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

#: Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")

_PALE, _DEEP = np.array([247, 251, 255]), np.array([74, 152, 214])  # dark text reads on both
# A chart's size, and the edges of its plot.
_WIDTH, _HEIGHT = 480, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 456, 12, 236


class Html(str):
    """Finished markup. `tag` and `join` escape all other text."""


def join(parts: Iterable[object]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. Write `class_` for `class`; an attribute that is None is left out."""
    pairs = "".join(
        f' {key.rstrip("_")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{pairs}>{join(children)}</{name}>")


def table(head: Iterable[Iterable[Html]], body: Iterable[Iterable[Html]]) -> Html:
    """Rows of cells, in a box that scrolls."""
    parts = (
        tag(name, *(tag("tr", *cells) for cells in rows))
        for name, rows in (("thead", head), ("tbody", body))
    )
    return tag("div", tag("table", *parts), class_="scroll", tabindex=0)


def shaded(share: float, *children: object, **attributes: object) -> Html:
    """A cell that is the darker, the nearer `share` is to 1."""
    red, green, blue = np.round(_PALE + np.clip(share, 0, 1) * (_DEEP - _PALE)).astype(int)
    return tag("td", *children, style=f"background:#{red:02x}{green:02x}{blue:02x}", **attributes)


def share_cell(value: float) -> Html:
    """A whole number is a count, and any other a share, which is shaded."""
    if isinstance(value, int):
        return tag("td", f"{value:,}")
    return tag("td", "–", class_="blank") if np.isnan(value) else shaded(value, f"{value:.2f}")


def chart(lines: Sequence[tuple[str, np.ndarray]], title: str, along: str, least: float) -> Html:
    """Lines, each a colour and its `[points, 2]`. The axis `along` reaches `least` or more."""
    finite = ((colour, points[np.isfinite(points[:, 1])]) for colour, points in lines)
    if not (curves := [(colour, points) for colour, points in finite if len(points)]):
        return tag("p", f"No run has a finite {title}.")
    places, values = np.concatenate([points for _, points in curves]).T
    across, up = _ticks(0, max(places.max(), least)), _ticks(values.min(), values.max())

    def place(at: float, value: float) -> tuple[float, float]:
        x = np.interp(at, across[[0, -1]], [_LEFT, _RIGHT])
        return round(x, 1), round(np.interp(value, up[[0, -1]], [_BOTTOM, _TOP]), 1)

    parts = [tag("text", along, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6)]
    for tick in across:
        parts.append(tag("text", f"{tick:,.10g}", x=place(tick, 0)[0], y=_BOTTOM + 18))
    for value in up:
        y = place(0, value)[1]
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
        parts.append(tag("text", f"{value:.5g}", x=_LEFT - 8, y=y, dy=4, class_="value"))
    for colour, points in reversed(curves):  # the best on top
        path = [place(*point) for point in points]
        parts.append(tag("polyline", points=" ".join(f"{x},{y}" for x, y in path), stroke=colour))
        # A single point has no line.
        parts.append(tag("circle", cx=path[-1][0], cy=path[-1][1], r=2.5, fill=colour))
    svg = tag("svg", tag("title", title), *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    return tag("figure", tag("figcaption", title), svg)


def _ticks(low: float, high: float) -> np.ndarray:
    """A few round numbers that enclose a range."""
    least = max(high - low, 1e-3 * abs(high), 1e-6) / 5
    gaps = 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10])
    gap = gaps[np.argmax(gaps >= least)]
    first = np.floor(low / gap)
    return gap * np.arange(first, max(np.ceil(high / gap), first + 1) + 1)
