import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from kdjax import InputError, Teacher
from kdjax.problem import rows

X = np.random.default_rng(0).normal(size=(30, 2))
PROBS = softmax(X, axis=1)


def never(rows):
    raise AssertionError("The teacher was asked.")


@pytest.mark.parametrize(("positive", "column"), [("ill", 0), ("well", 1)])
def test_one_column_is_the_positive_class(ask, positive, column):
    options = {"classes": ["well", "ill"], "positive": positive}
    risk = expit(X[:, 0])
    for teacher in (
        Teacher(lambda x: x[:, :1], outputs="logits", **options),
        Teacher.from_probs(pd.Series(risk), **options),
    ):
        np.testing.assert_allclose(ask(teacher, X)[:, column], risk, atol=1e-6)


@pytest.mark.parametrize("classes", [None, [0, 1]])
def test_one_column_is_never_guessed_at(ask, classes):
    with pytest.raises(InputError, match="positive="):
        ask(Teacher(lambda x: x[:, :1], classes, outputs="logits"), X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": "a"}, "needs classes="),
        ({"positive": "c", "classes": ["a", "b"]}, "needs classes="),
        ({"positive": "a", "classes": ["a", "b"], "outputs": "labels"}, "does not go with"),
        ({"cache": "folder"}, "needs a name"),
        ({"preprocess": 3}, "must be a function"),
        ({"batch_size": 1.5}, "batch_size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        Teacher(never, **options)


def test_preprocess_comes_first(ask):
    teacher = Teacher(lambda x: x, outputs="logits", preprocess=lambda x: -x)
    np.testing.assert_allclose(ask(teacher, X), PROBS[:, ::-1], atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_teacher_that_changes_its_mind_is_reported(ask):
    rng, sizes = np.random.default_rng(0), []

    def noisy(x):
        sizes.append(len(x))
        return rng.dirichlet([1, 1], len(x))

    with pytest.warns(UserWarning, match="'noisy' was asked twice.*training mode"):
        ask(Teacher(noisy, name="noisy", batch_size=20), X)
    ask(Teacher(noisy, check_repeatable=False), X)
    ask(Teacher(lambda x: x, outputs="logits"), X)
    assert sizes == [20, 8, 10, 30]


@pytest.mark.parametrize("progress", [True, False, None])
def test_the_bar_is_on_standard_error(ask, capsys, monkeypatch, progress):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    ask(Teacher(lambda x: x, outputs="logits", name="[/net]"), X, progress=progress)
    out, err = capsys.readouterr()
    assert out == "" and ("Asking [/net]" in err and "100%" in err if progress else err == "")


def test_a_pandas_index_must_be_the_datas(ask):
    x, probs, y = pd.DataFrame(X), pd.DataFrame(PROBS), pd.Series(np.arange(30) % 2)
    np.testing.assert_allclose(ask(Teacher.from_probs(probs[::-1]), x[::-1]), PROBS[::-1], 1e-6)
    with pytest.raises(InputError, match=r"'saved' has another index.*29 in row 0, not 0"):
        ask(Teacher.from_probs(probs[::-1], name="saved"), x)
    with pytest.raises(InputError, match="y has another index"):
        ask(never, x, y[::-1])
    with pytest.raises(InputError, match="validation y has another index"):
        ask(never, x, y, validation=(x, y[::-1]))
    with pytest.raises(InputError, match="groups has another index"):
        ask(never, x, y, groups=y[::-1], grid={"steps": [1, 2]})


def test_limits_are_met_before_any_teacher_is_asked(ask):
    with pytest.raises(InputError, match="the limit is 100,000,000"):
        ask(never, np.broadcast_to(1.0, (rows.MOST_ROWS + 1, 1)))
    with pytest.raises(InputError, match="50,000 rows of 90,000 numbers"):
        ask(Teacher(never, range(90_000)), np.ones((50_000, 1)))
    with pytest.raises(InputError, match="Cut the longest"):
        ask(never, [np.ones(1_000_000)] + [np.ones(1)] * 5_000)
