"""Answers in the forms that other programs give them."""

import io

import numpy as np
import pandas as pd
import pytest

from kdjax import InputError, Teacher

X = np.zeros((2, 1))
PROBS = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
CLASSES = ["bad", "fair", "good"]


def pipeline(scores, top=3):
    """What a Hugging Face pipeline gives: each row's classes, the likeliest first."""
    return [
        [{"label": CLASSES[i].upper(), "score": row[i]} for i in np.argsort(-row)[:top]]
        for row in scores
    ]


@pytest.mark.parametrize(
    ("outputs", "answer", "expected"),
    [
        ("probabilities", pipeline(PROBS), PROBS),
        ("probabilities", pipeline(PROBS, top=2), PROBS),
        ("top_k", pipeline(PROBS, top=2), PROBS),
        ("logits", pipeline(np.log(PROBS) + 3), PROBS),
        ("labels", pipeline(PROBS), [[1, 0, 0], [0, 0, 1]]),
        (
            "probabilities",
            [row[0] for row in pipeline(PROBS)],
            [[0.7, 0.15, 0.15], [0.2, 0.2, 0.6]],
        ),
        ("probabilities", [{"labels": CLASSES[::-1], "scores": p[::-1]} for p in PROBS], PROBS),
        ("probabilities", [dict(zip(CLASSES, p, strict=True)) for p in PROBS], PROBS),
    ],
)
def test_scores_by_label(ask, outputs, answer, expected):
    for teacher in (
        Teacher(lambda x: answer, CLASSES, outputs=outputs),
        Teacher.from_probs(answer, CLASSES, outputs=outputs),
    ):
        np.testing.assert_allclose(ask(teacher, X), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("classes", "message"), [(None, "list them all"), (["bad", "good"], "'FAIR' is not among")]
)
def test_scores_by_label_need_their_classes(ask, classes, message):
    with pytest.raises(InputError, match=message):
        ask(Teacher(lambda x: pipeline(PROBS), classes), X)


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("prediction,a,b,c\na,0.7,0.2,0.1\nc,0.1,0.3,0.6", ("a", "b", "c")),
        ("id,prediction,0,1,2\n7,0,0.7,0.2,0.1\n8,2,0.1,0.3,0.6", ("0", "1", "2")),
        ("prediction,'=1,NA,z\n'=1,0.7,0.2,0.1\nz,0.1,0.3,0.6", ("=1", "NA", "z")),
        ("prediction,q,r\n0.7,0.2,0.1\n0.1,0.3,0.6", ("prediction", "q", "r")),
    ],
)
def test_the_output_of_kdjax_predict_teaches(ask, text, classes):
    table = pd.read_csv(io.StringIO(text))
    assert Teacher.from_probs(table).classes == classes
    for teacher in (Teacher.from_probs(table), Teacher(lambda x: table, classes[::-1])):
        np.testing.assert_allclose(ask(teacher, X), PROBS, atol=1e-6)


def test_rounding_below_zero_is_clipped(ask):
    for teacher in (
        Teacher.from_probs([[-1.2e-7, 1.0000001]] * 2),
        Teacher.from_probs([1.0000001] * 2, [0, 1], positive=1),
    ):
        assert ask(teacher, X).tolist() == [[0, 1]] * 2
    with pytest.raises(InputError, match="negative"):
        ask(Teacher.from_probs([[-0.001, 1.001]] * 2), X)
