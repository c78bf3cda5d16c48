import pytest

from kdjax.sweeping.inputs import Inputs


@pytest.fixture
def ask():
    """The probabilities that the student would be given, in the order of its classes."""

    def ask(teacher, x, y=None, **options):
        options = {"classes": None, "validation": None, "splits": None, "seeds": [0]} | options
        inputs = Inputs(x, y, teachers=[teacher], **options)
        return inputs.data(inputs.ask()).answers.probs

    return ask
