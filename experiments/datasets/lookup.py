"""Where a data set is: under `KDJAX_DATA`, or else downloaded into the cache."""

import os
from pathlib import Path, PurePosixPath

from kdjax.errors import InputError


def cache_dir() -> Path:
    """The folder for downloads and derived arrays: `KDJAX_CACHE`, or the system's cache."""
    if folder := os.environ.get("KDJAX_CACHE"):
        return Path(folder).expanduser()
    import pooch

    return pooch.os_cache("kdjax")


def find(
    *names: str,
    url: str | None = None,
    sha256: str | None = None,
    origin: str = "",
    shipped: Path | None = None,
) -> Path:
    """The first of `names` that is under `KDJAX_DATA`, or else a download of `url`.

    Args:
        names: Relative paths of the forms that the data may take. The first is the form that
            the publisher gives, and names the download.
        url: The publisher's file. It is fetched once, and never if `KDJAX_OFFLINE` is set.
        sha256: What a download must hash to. Local copies are not checked: they may be repacked.
        origin: Where a person gets data that has no `url`, for the error message.
        shipped: A copy in an installed package, which spares the download if it exists.
    """
    root = _data_root()
    for name in names:
        if root and (root / name).exists():
            return root / name
    if shipped and shipped.exists():
        return shipped

    place = f"{root / names[0]}" if root else f"$KDJAX_DATA/{names[0]} (KDJAX_DATA is not set)"
    advice = f"Get it from {url or origin} and put it at {place}."
    if url is None:
        raise InputError(f"{names[0]} was not found. {advice}")

    download = cache_dir() / "downloads" / PurePosixPath(names[0])
    if os.environ.get("KDJAX_OFFLINE") and not download.exists():
        raise InputError(f"{names[0]} was not found, and KDJAX_OFFLINE is set. {advice}")
    import pooch

    try:
        return Path(pooch.retrieve(url, sha256, fname=download.name, path=download.parent))
    except (OSError, ValueError) as error:  # pooch reports a wrong hash as a ValueError.
        raise InputError(
            f"{names[0]} was not found, and its download failed ({error}). {advice}"
        ) from error


def _data_root() -> Path | None:
    if not os.environ.get("KDJAX_DATA"):
        return None
    root = Path(os.environ["KDJAX_DATA"]).expanduser()
    if not root.is_dir():
        raise InputError(f"KDJAX_DATA is {root}, which is not a folder.")
    return root
