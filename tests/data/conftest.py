import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file byte for byte in the working folder, and returns its name."""
    monkeypatch.chdir(tmp_path)

    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write
