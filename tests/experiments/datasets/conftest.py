import functools
import http.server
import threading
from types import SimpleNamespace

import pytest

from experiments.datasets import hapt, mnist, physionet, series


@pytest.fixture(autouse=True)
def _own_cache_and_no_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KDJAX_OFFLINE", "1")


@pytest.fixture
def local(tmp_path, monkeypatch):
    """An empty `KDJAX_DATA`."""
    folder = tmp_path / "data"
    folder.mkdir()
    monkeypatch.setenv("KDJAX_DATA", str(folder))
    return folder


@pytest.fixture
def publisher(tmp_path, monkeypatch, local, _own_cache_and_no_downloads):
    """A loopback server that stands in for every publisher, and serves its `folder`."""
    folder, requests = tmp_path / "publisher", []
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(mnist, "MNIST_URL", url)
    monkeypatch.setattr(physionet, "PHYSIONET_URL", url)
    monkeypatch.setattr(series, "UCR_URL", url)
    monkeypatch.setattr(series, "HAR_URL", f"{url}/har.zip")
    monkeypatch.setattr(hapt, "HAPT_URL", f"{url}/hapt.zip")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("KDJAX_OFFLINE")
    yield SimpleNamespace(url=url, folder=folder, requests=requests)
    server.shutdown()
    thread.join()
    server.server_close()
