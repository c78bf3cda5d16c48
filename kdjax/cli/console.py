"""Output for people. Users' text is printed as it is, never as markup or terminal codes."""

import sys
from collections.abc import Iterable, Sequence

# The library and the readers name a remedy as an argument in Python.
_FLAGS = {
    "category_columns=": "--category-column",
    "column_names=": "--columns",
    "ignored_columns=": "--ignore-column",
    "scale=False": "--no-scale",
    "convert it with .astype('category')": "name it with --category-column",
    "Make it the index with .set_index()": "Name it with --id-column",
    "out with .drop()": "out with --ignore-column",
    "invent=": "--invent",
    "queries=": "--queries",
    "prune=": "--prune",
    "patience=": "--patience",
    "metric='agreement'": "--metric agreement",
    "class_map=": "--class-map",
    "fill='interpolate'": "--fill interpolate",
    "group_column=": "--group-column",
    "id_column=": "--id-column",
    "image_size=": "--image-size",
    "label_column=": "--label-column",
    "pass outputs='logits'": "add :outputs=logits to its --teacher",
    "pass missing='skip'": "add :missing=skip to its --teacher",
    "pass check_repeatable=False": "add :check_repeatable=false to its --teacher",
    "missing='skip'": ":missing=skip",
    "with output_name=": "with --teacher FILE:output_name=NAME",
}


def say(message: str) -> None:
    """Prints one line on standard error."""
    print(printable(" ".join(message.splitlines())), file=sys.stderr)


def as_flags(message: str) -> str:
    """
    >>> as_flags("Name it with id_column=.")
    'Name it with --id-column.'
    """
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table of results on standard output."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(printable(name), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def listing(names: Sequence[object], most: int = 20) -> str:
    """
    >>> listing(["cat", "dog", "eel"], most=2)
    'cat, dog and 1 more'
    """
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def printable(text: str) -> str:
    """`text`, with escapes for control characters and for those that the output cannot encode."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
