import contextlib
import http.server
import threading

import pytest

from tests.plans import planned


@pytest.fixture
def ask():
    """The probabilities that the student would be given, in the order of its classes."""

    def ask(teacher, x, y=None, **options):
        return planned(x, y, teachers=[teacher], **options).answers.probs

    return ask


@pytest.fixture
def serve():
    """Starts a server on loopback, which lasts as long as the test."""

    def serve(handler):
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return server

    with contextlib.ExitStack() as stack:
        yield serve
