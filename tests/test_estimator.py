import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import kdjax
from kdjax import StudentClassifier
from tests.tables import shop_teacher, shops

SMALL = {"model": "mlp", "steps": 60, "learning_rate": 0.05, "options": {"hidden": 8, "devices": 1}}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows change the random batches.",
    "check_classifiers_classes": "The label -1 may mean 'no label', so it is refused.",
}


@pytest.mark.slow
@parametrize_with_checks(
    [StudentClassifier(**SMALL)], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_the_teacher_sees_transformed_rows(blobs, blob_teacher):
    x, y = blobs
    student = StudentClassifier([blob_teacher([0, 1, 2, 3])], **SMALL)
    pipeline = make_pipeline(FunctionTransformer(np.negative), student).fit(-x)
    assert pipeline.score(-x, y) > 0.95
    assert clone(student).teachers[0] is student.teachers[0]


def test_cross_validation_and_search(blobs):
    x, y = blobs
    names = np.array(list("abcd"))[y]
    assert cross_val_score(StudentClassifier(**SMALL), x, names, cv=2).min() > 0.9
    search = GridSearchCV(StudentClassifier(**SMALL), {"learning_rate": [1e-6, 0.05]}, cv=2)
    assert search.fit(x, names).best_params_ == {"learning_rate": 0.05}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* has missing")
def test_a_raw_table_with_a_few_labels():
    table = shops(200)
    truth = np.array(["poor", "good"])[shop_teacher(table).argmax(1)]
    labels = pd.Series(truth, table.index).where(np.arange(200) < 20)
    teacher = kdjax.Teacher(shop_teacher, ["poor", "good"])
    fitted = StudentClassifier([teacher], steps=150).fit(table, labels)
    assert list(fitted.classes_) == ["good", "poor"]
    assert fitted.score(table, truth) > 0.9


def test_an_option_cannot_be_given_twice(blobs):
    with pytest.raises(kdjax.InputError, match="steps= has an argument of its own"):
        StudentClassifier(options={"steps": 3}).fit(*blobs)
