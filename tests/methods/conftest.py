import pytest

import kdjax
from kdjax.methods import Auto


class Caught(Exception):
    pass


class Catch(Auto):
    def prepare(self, problem, earlier):
        raise Caught(problem)


@pytest.fixture(scope="session")
def prepare():
    """What a method would train a student on. A teacher may be a table of saved answers."""

    def prepare(method, x, y, teachers, **options):
        teachers = [
            t if isinstance(t, kdjax.Teacher) else kdjax.Teacher.from_probs(t, missing="skip")
            for t in teachers
        ]
        with pytest.raises(Caught) as caught:
            kdjax.sweep(x, y, teachers=teachers, method=Catch(), **options)
        return method.prepare(caught.value.args[0], ())

    return prepare
