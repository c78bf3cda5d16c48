"""Parses the `name=value` options."""

import unicodedata
from collections.abc import Iterable, Iterator

from kdjax.errors import InputError

Value = bool | int | float | str


def parse_settings(options: Iterable[str]) -> dict[str, Value]:
    """
    >>> parse_settings(["lam=0.1", "scale-by-t2=true"])
    {'lam': 0.1, 'scale_by_t2': True}
    """
    settings = {}
    for name, (value, *others) in _assignments("--set", options):
        if others:
            raise InputError(
                f"--set takes one value for {name}. Write decimals as 0.5, "
                "and give several values to the --grid of `kdjax sweep`."
            )
        settings[name] = value
    return settings


def parse_grid(options: Iterable[str]) -> dict[str, list[Value]]:
    """
    >>> parse_grid(["lam=0.1,0.5", "temperature=2, 4"])
    {'lam': [0.1, 0.5], 'temperature': [2, 4]}
    """
    return dict(_assignments("--grid", options))


def parse_class_map(options: Iterable[str]) -> dict[str, str]:
    """
    >>> parse_class_map(["Walking=walk", "<=50K=low"])
    {'Walking': 'walk', '<=50K': 'low'}
    """
    renames: dict[str, str] = {}
    for option in options:
        old, _, new = map(str.strip, unicodedata.normalize("NFC", option).rpartition("="))
        if not old or not new:
            raise InputError(f"Cannot read --class-map {option!r}. Write each as OLD=NEW.")
        if renames.setdefault(old, new) != new:
            raise InputError(f"--class-map renames {old!r} twice.")
    return renames


def _assignments(flag: str, options: Iterable[str]) -> Iterator[tuple[str, list[Value]]]:
    seen = set()
    for option in options:
        name, _, text = option.partition("=")
        name = name.strip().lower().replace("-", "_")
        values = [value.strip() for value in text.split(",")]
        if not name.isidentifier() or not all(values) or "=" in text:
            example = "lam=0.1,0.5" if flag == "--grid" else "lam=0.1"
            raise InputError(f"Cannot read {flag} {option!r}. Write each as {flag} {example}.")
        if name in seen:
            raise InputError(f"{flag} names {name} twice.")
        seen.add(name)
        yield name, [_value(value) for value in values]


def _value(text: str) -> Value:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.lower(), text)
