import pytest

from kdjax import Teacher
from tests.plans import planned


@pytest.fixture(scope="session")
def prepare():
    """What a method would train a student on. A teacher may be a table of saved answers."""

    def prepare(method, x, y, teachers, **options):
        teachers = [
            t if isinstance(t, Teacher) else Teacher.from_probs(t, missing="skip") for t in teachers
        ]
        (run,) = planned(x, y, teachers=teachers, **options).runs
        return method.prepare(run.problem, ())

    return prepare
