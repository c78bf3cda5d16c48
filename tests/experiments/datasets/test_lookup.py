import hashlib

import pytest

from experiments.datasets.lookup import cache_dir, find
from kdjax.errors import InputError


def test_local_copy_comes_before_a_download(local, publisher):
    (local / "b.txt").write_text("local")
    assert find("a.txt", "b.txt", url=f"{publisher.url}/a.txt").read_text() == "local"
    assert publisher.requests == []


def test_downloads_once_and_then_works_offline(publisher, monkeypatch):
    (publisher.folder / "a.txt").write_bytes(b"published")
    where = {"url": f"{publisher.url}/a.txt", "sha256": hashlib.sha256(b"published").hexdigest()}
    path = find("set/a.txt", **where)
    assert path.read_bytes() == b"published"
    assert path.is_relative_to(cache_dir().resolve())
    assert find("set/a.txt", **where) == path
    monkeypatch.setenv("KDJAX_OFFLINE", "1")
    assert find("set/a.txt", **where) == path
    assert publisher.requests == ["/a.txt"]


@pytest.mark.parametrize("served", [False, True], ids=["missing", "wrong hash"])
def test_failed_download_says_what_to_put_where_and_keeps_nothing(local, publisher, served):
    if served:
        (publisher.folder / "a.txt").write_text("an error page")
    with pytest.raises(InputError) as error:
        find("set/a.txt", url=f"{publisher.url}/a.txt", sha256="0" * 64)
    assert f"from {publisher.url}/a.txt and put it at {local / 'set/a.txt'}" in str(error.value)
    assert not [path for path in cache_dir().rglob("*") if path.is_file()]


def test_offline_asks_no_one(publisher, monkeypatch):
    monkeypatch.setenv("KDJAX_OFFLINE", "1")
    with pytest.raises(InputError, match="KDJAX_OFFLINE is set"):
        find("a.txt", url=f"{publisher.url}/a.txt")
    assert publisher.requests == []


def test_data_without_a_download_names_the_variable(monkeypatch):
    monkeypatch.delenv("KDJAX_DATA", raising=False)
    with pytest.raises(InputError, match=r"from its authors and put it at \$KDJAX_DATA/a.txt"):
        find("a.txt", origin="its authors")


def test_mistyped_data_folder_is_an_error(local, monkeypatch):
    monkeypatch.setenv("KDJAX_DATA", str(local / "typo"))
    with pytest.raises(InputError, match="not a folder"):
        find("a.txt")
