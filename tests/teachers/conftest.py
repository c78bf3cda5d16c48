import pytest

from tests.plans import planned


@pytest.fixture
def ask():
    """The probabilities that the student would be given, in the order of its classes."""

    def ask(teacher, x, y=None, **options):
        return planned(x, y, teachers=[teacher], **options).answers.probs

    return ask
