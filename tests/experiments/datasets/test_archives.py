import io
import shutil
import tarfile
from pathlib import Path

import pytest

from experiments.datasets.archives import read_file, read_files
from kdjax.errors import InputError


@pytest.fixture(params=["folder", "zip", "gztar", "xztar"])
def source(request, tmp_path):
    folder = tmp_path / "files"
    (folder / "set").mkdir(parents=True)
    for name in ["b.txt", "a.txt", "._a.txt", "c.csv"]:
        (folder / "set" / name).write_text(name)
    if request.param == "folder":
        return folder
    return Path(shutil.make_archive(tmp_path / "archive", request.param, folder))


def test_every_form_gives_the_same_files_in_order(source):
    files = [(str(name), content) for name, content in read_files(source, "*.txt").items()]
    assert files == [("set/a.txt", b"a.txt"), ("set/b.txt", b"b.txt")]


def test_one_file_must_be_exactly_one(source):
    assert read_file(source, "*.csv") == b"c.csv"
    with pytest.raises(InputError, match="holds no"):
        read_file(source, "d.txt")
    with pytest.raises(InputError, match="holds 2 files"):
        read_file(source, "*.txt")


@pytest.mark.parametrize("source", ["zip", "gztar", "xztar"], indirect=True)
def test_cut_archive_is_called_damaged(source):
    source.write_bytes(source.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged"):
        read_files(source, "*.txt")


def test_links_are_not_followed_and_nothing_is_written(tmp_path):
    (tmp_path / "in").mkdir()
    path = tmp_path / "in" / "a.tar"
    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, "../up.txt"
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("../up.txt"), io.BytesIO())
        archive.addfile(link)
    assert [name.name for name in read_files(path, "*.txt")] == ["up.txt"]
    assert not list(tmp_path.rglob("*.txt"))
