import sys
from typing import NamedTuple

import pytest

from kdjax import runtime
from kdjax.cli import main


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def kdjax_command(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder, with no cache on disk."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(runtime, "cache_compilations", lambda: None)

    def run(line):
        return Run(main(line.split()), *capsys.readouterr())

    return run
