"""HTML in which text is escaped unless it is known to be markup."""

from collections.abc import Iterable
from html import escape
from typing import Any

import numpy as np

_PALE, _DEEP = np.array([247, 251, 255]), np.array([74, 152, 214])  # dark text reads on both


class Html(str):
    """Finished markup."""


def join(parts: Iterable[Any]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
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


def shaded(share: float, *children: Any, **attributes: Any) -> Html:
    """A cell that is the darker, the nearer `share` is to 1."""
    red, green, blue = np.round(_PALE + np.clip(share, 0, 1) * (_DEEP - _PALE)).astype(int)
    return tag("td", *children, style=f"background:#{red:02x}{green:02x}{blue:02x}", **attributes)
