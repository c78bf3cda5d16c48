import gc
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import kdjax
from kdjax import Teacher
from kdjax.geometry import structure
from kdjax.geometry.convolutions import RandomConvolutions
from kdjax.methods import Auto
from kdjax.models import Outputs
from tests.plans import planned

pytestmark = pytest.mark.filterwarnings("ignore:Method .auto. set aside")

IMAGES, DIGITS = load_digits(return_X_y=True)
X, Y = IMAGES[1::3] / 16, DIGITS[1::3]


def expert(classes):
    own = np.isin(DIGITS[::3], classes)
    model = LogisticRegression(max_iter=300)
    model.fit(IMAGES[::3][own] / 16, DIGITS[::3][own], np.full(own.sum(), 10))
    return pd.DataFrame(model.predict_proba(X), columns=list(classes))


LOW, HIGH, ALL = expert(range(6)), expert(range(4, 10)), expert(range(10))


def labels(each=2, classes=range(10)):
    rank = pd.Series(Y).groupby(Y).cumcount()
    return np.where((rank < each) & np.isin(Y, classes), Y, None)


def targets(y, *teachers, x=X, model="mlp", prior=None):
    """What the student would be trained on."""
    teachers = [t if isinstance(t, Teacher) else Teacher.from_probs(t) for t in teachers]
    (run,) = planned(x, y, teachers=teachers, model=model).runs
    found = Auto(class_prior=prior).prepare(run.problem, ())
    np.testing.assert_allclose(found.arrays.sum(1), 1, atol=1e-5)
    return found


def traced(problem):
    """The targets, and the most memory that building them held."""
    tracemalloc.start()
    try:
        return Auto().prepare(problem, ()), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def accuracy(found, rows=slice(None)):
    return np.mean((found.arrays.argmax(1) == Y)[rows])


def test_it_beats_the_teachers_mean_and_the_labels_alone():
    mean = pd.concat([LOW, HIGH]).groupby(level=0).mean().idxmax(axis=1)
    both = accuracy(targets(labels(), LOW, HIGH))
    assert both > 0.87
    assert both > max(np.mean(mean == Y), accuracy(targets(labels()))) + 0.02


@pytest.mark.parametrize(
    "useless",
    [
        np.random.default_rng(0).dirichlet(np.full(10, 0.3), len(Y)),
        np.tile(np.arange(10) / 45, (len(Y), 1)),
        np.roll(ALL.to_numpy(), 1, axis=1),
    ],
    ids=["random", "constant", "shuffled"],
)
def test_a_useless_teacher_costs_little_and_earns_little_trust(useless):
    found = targets(labels(), LOW, HIGH, Teacher.from_probs(useless, range(10), name="useless"))
    assert accuracy(found) > accuracy(targets(labels(), LOW, HIGH)) - 0.02
    assert found.report.trust.loc["useless"].mean() < 0.15


def test_a_constant_teacher_changes_nothing_however_few_the_labels():
    constant = Teacher.from_probs(np.tile([0.9, 0.1], (len(Y), 1)), [0, 1])
    with_it, without = (targets(labels(1), LOW, HIGH, *more) for more in ([constant], []))
    np.testing.assert_array_equal(with_it.arrays, without.arrays)


def test_a_class_with_no_label_keeps_its_recall():
    for missing in (2, 7):
        found = targets(labels(classes=np.delete(range(10), missing)), LOW, HIGH)
        assert accuracy(found, missing == Y) > 0.75


def test_a_class_that_only_the_labels_know_is_learned():
    assert accuracy(targets(labels(5), expert([0, 1, 2, 4, 5, 6, 8, 9])), np.isin(Y, (3, 7))) > 0.75


def test_a_single_label_does_not_spoil_a_good_teacher():
    assert accuracy(targets(labels(1, [3]), ALL)) > np.mean(ALL.idxmax(axis=1) == Y) - 0.02


def test_with_no_labels_one_teacher_is_distilled_as_it_is_if_the_rows_say_nothing():
    x = np.random.default_rng(0).normal(size=X.shape)
    np.testing.assert_allclose(targets(None, ALL, x=x).arrays, ALL, atol=1e-5)


def test_with_no_labels_similar_rows_mend_a_teacher_and_keep_its_confidence():
    found = targets(None, ALL)
    assert accuracy(found) >= np.mean(ALL.idxmax(axis=1) == Y)
    assert found.arrays.max(1).mean() == pytest.approx(ALL.max(axis=1).mean(), abs=0.005)


def test_with_no_labels_disjoint_teachers_warn():
    with pytest.warns(UserWarning, match="disjoint"):
        targets(None, expert(range(5)), expert(range(5, 10)))


@pytest.mark.filterwarnings("ignore:Some teachers are disjoint")
def test_a_teacher_of_two_classes_does_not_win_every_doubtful_row():
    few, rest = expert([1, 4]), expert([0, 2, 3, 5, 6, 7, 8, 9])
    found = targets(None, few, rest)
    assert np.mean(pd.concat([few, rest], axis=1).idxmax(axis=1) == Y) < 0.8
    assert accuracy(found) > 0.86
    assert found.arrays.max(1).mean() < 0.92


@pytest.mark.filterwarnings("ignore:Some teachers are disjoint")
def test_a_rare_class_of_a_specialist_stays_rare():
    rows = np.flatnonzero((Y != 3) | (np.arange(len(Y)) < 30))
    halves = expert(range(5)).iloc[rows], expert(range(5, 10)).iloc[rows]
    chosen = targets(None, *halves, x=X[rows]).arrays.argmax(1)
    assert np.mean(Y[rows] == 3) < 0.01 and np.mean(chosen == 3) < 0.05


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("y", "teachers"),
    [
        (None, [expert(range(5)), expert(range(5, 10))]),
        (None, [Teacher.from_probs(ALL.idxmax(axis=1), range(10), outputs="labels")]),
        (labels(), [LOW, HIGH]),
        (labels(), []),
    ],
    ids=["disjoint", "hard", "both", "labels"],
)
def test_the_targets_have_the_shares_of_a_class_prior(y, teachers):
    shares = np.bincount(Y) / len(Y)
    found = targets(y, *teachers, prior=np.bincount(Y))
    np.testing.assert_allclose(found.arrays.mean(0), shares, atol=0.004)
    assert accuracy(found) > 0.78


def test_a_class_prior_undoes_a_teachers_lean():
    leaning = ALL * np.where(np.arange(10) == 8, 200, 1)
    leaning = leaning.div(leaning.sum(axis=1), axis=0)
    assert np.mean(leaning.idxmax(axis=1) == Y) < 0.85
    assert accuracy(targets(None, leaning, prior="Uniform")) > 0.93


def test_a_class_prior_may_name_the_classes_in_any_order():
    shares = np.arange(1, 11)
    by_name = {str(name): shares[name] for name in reversed(range(10))}
    expected = targets(None, ALL, prior=shares).arrays
    for prior in (by_name, pd.Series(by_name) / 55):
        np.testing.assert_allclose(targets(None, ALL, prior=prior).arrays, expected, atol=1e-5)
    assert hash(Auto(class_prior=by_name)) == hash(Auto(class_prior=pd.Series(by_name)))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ("balanced", "must be 'uniform', or a positive share"),
        (0.5, "must be 'uniform'"),
        ([0.5, -0.1, 0.6], "positive"),
        ([0.5, np.nan, 0.5], "positive"),
        ([0.5, 0.5], "has 2 shares, but there are 3 classes"),
        ({"a": 0.5, "b": 0.5}, "no share for the classes 'c'"),
        ({"a": 1, "b": 1, "c": 1, "d": 1}, "has the class 'd'"),
    ],
)
def test_a_bad_class_prior_is_refused_before_a_teacher_is_asked(prior, message):
    teacher = Teacher(lambda x: pytest.fail("It was asked."), ["a", "b", "c"])
    with pytest.raises(kdjax.InputError, match=message):
        kdjax.fit(X, teachers=[teacher], class_prior=prior)


def test_a_class_prior_is_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="not used: every row has a label"):
        targets(Y, ALL, prior="uniform")
    (run,) = planned(X, teachers=[Teacher.from_probs(LOW)], classes=range(7)).runs
    with pytest.warns(UserWarning, match=r"classes \[6\], so their shares"):
        found = Auto(class_prior="uniform").prepare(run.problem, ())
    np.testing.assert_allclose(found.arrays.mean(0), [1 / 6] * 6 + [0], atol=1e-3)


def test_a_subclass_keeps_its_positional_settings():
    class Mine(Auto):
        weight: float

    assert Mine(2.0).weight == 2


def test_with_every_label_and_no_teacher_it_is_supervised():
    found, logits = Auto().prepare(planned(X, Y).runs[0].problem, ()), X[:, 20:30]
    batch = kdjax.Batch(None, found.where, Y, targets=found.arrays)
    loss = jax.jit(Auto().loss)(Outputs(logits, None), None, batch)
    np.testing.assert_allclose(loss, -log_softmax(logits, 1)[np.arange(len(Y)), Y], 1e-5)


@pytest.mark.filterwarnings("ignore:.*regression")
def test_with_every_label_and_no_teacher_nothing_grows_with_rows_times_classes():
    (run,) = planned(np.zeros((20_000, 1)), np.arange(20_000)).runs
    found, peak = traced(run.problem)
    assert found.arrays is None and peak < 10**7
    assert found.report.trust.shape == (0, 20_000)


def test_many_classes_take_a_few_copies_of_the_answers():
    rng, classes = np.random.default_rng(0), 200
    y = np.arange(1000) % classes
    x = rng.normal(size=(classes, 8))[y] + 0.05 * rng.normal(size=(1000, 8))
    teacher = Teacher.from_probs(0.5 * np.eye(classes)[y] + 0.5 / classes)
    (run,) = planned(x, np.where(np.arange(1000) < 400, y, None), teachers=[teacher]).runs
    targets(labels(), ALL)  # so that imports do not count
    shared = structure.structure_of(run.problem, np.ones(1000, bool))
    found, peak = traced(run.problem)
    assert (found.arrays.argmax(1) == y).all() and len(shared.points) == 1000
    assert peak < 25 * found.arrays.nbytes


def test_targets_that_cannot_fit_in_memory_are_refused(monkeypatch):
    (run,) = planned(X, teachers=[Teacher.from_probs(ALL)]).runs
    monkeypatch.setattr("os.sysconf", lambda name: 100)
    with pytest.raises(kdjax.InputError, match=r"599 rows of 10 classes.*'uhc'"):
        Auto().prepare(run.problem, ())


def test_a_label_always_stays_its_rows_likeliest_class():
    assert accuracy(targets(Y, LOW, HIGH)) == 1


@pytest.mark.parametrize("outputs", ["labels", "top_k"])
def test_teachers_that_say_less(outputs):
    def less(probs):
        top = probs.where(probs.rank(axis=1, ascending=False) <= 2)
        answer = probs.idxmax(axis=1) if outputs == "labels" else top
        return Teacher.from_probs(answer, probs.columns, outputs=outputs)

    assert accuracy(targets(labels(), less(LOW), less(HIGH))) > 0.8


def test_unanswered_rows_borrow_from_their_neighbours():
    silent = np.arange(len(Y)) % 3 == 0
    teacher = Teacher.from_probs(ALL.mask(pd.Series(silent), axis=0), missing="skip")
    assert accuracy(targets(labels(), teacher), silent) > 0.7


def test_rows_outside_the_graphs_core_fare_as_well(monkeypatch):
    monkeypatch.setattr(structure, "_CORE_ROWS", 250)
    monkeypatch.setattr(structure, "_shared", {})
    assert accuracy(targets(labels(), LOW, HIGH)) > 0.85


def test_unbalanced_classes_keep_their_shares():
    rows = np.flatnonzero((Y == 0) | (np.arange(len(Y)) % 6 == 0))
    found = targets(labels(1)[rows], ALL.iloc[rows], x=X[rows])
    assert found.arrays[:, 0].mean() == pytest.approx(np.mean(Y[rows] == 0), abs=0.03)


def test_sequences_of_unequal_length_are_told_apart_by_shape():
    rng, y = np.random.default_rng(0), np.arange(90) % 3
    x = [np.sin(np.arange(rng.integers(40, 60)) * 0.3 * (1 + c) + rng.uniform(0, 7)) for c in y]
    found = targets(np.where(np.arange(90) < 6, y, None), x=x, model="lstm")
    assert np.mean(found.arrays.argmax(1) == y) > 0.9


def test_padding_changes_no_convolution_feature():
    x, lengths = np.random.default_rng(0).normal(size=(4, 30, 2)).astype("f4"), np.full(4, 20)
    convolve = RandomConvolutions(x, lengths)
    np.testing.assert_allclose(convolve(x, lengths), convolve(x[:, :20], lengths), atol=1e-5)


@pytest.mark.slow
def test_the_result_reports_trust_and_rows_to_label():
    y, teachers = labels(), [Teacher.from_probs(LOW, name="low"), Teacher.from_probs(HIGH)]
    split = kdjax.Split(np.arange(1, len(Y)))
    result = kdjax.sweep(X, y, teachers=teachers, splits={"a": split}, steps=300)
    trust, rows = result.report()
    assert (trust.loc["low", :5] > 0.7).all() and (trust.loc["low", 6:] == 0).all()
    assert len(set(rows)) == 20 and pd.isna(y[rows]).all()
    wrong = result.best.predict(X) != Y
    assert wrong.mean() < 0.13 and wrong[rows].mean() > 3 * wrong.mean()


def test_the_report_offers_as_many_rows_as_are_asked_for():
    y = labels()
    found = targets(y, LOW, HIGH).report
    np.testing.assert_array_equal(found.to_label(100)[:20], found.label_next)
    assert len(set(found.to_label(100))) == 100
    assert sorted(found.to_label(10**6)) == np.flatnonzero(pd.isna(y)).tolist()
    with pytest.raises(kdjax.InputError, match="count"):
        found.to_label(-1)


def test_the_report_gives_the_weights_and_a_warning_names_who_was_set_aside():
    noise = np.random.default_rng(0).dirichlet(np.full(10, 0.3), len(Y))
    with pytest.warns(UserWarning, match=r"set aside the teachers \['teacher 2'\]"):
        weights = targets(None, ALL, noise, ALL).report.weights
    assert weights.to_dict() == {"teacher 1": 0.5, "teacher 2": 0, "teacher 3": 0.5}


def test_splits_of_the_same_rows_share_their_structure(monkeypatch):
    built, embed = [], structure.embed
    monkeypatch.setattr(structure, "_shared", {})
    monkeypatch.setattr(structure, "embed", lambda problem: built.append(1) or embed(problem))
    rows = np.arange(200)
    splits = {"few": (rows, rows[:20]), "more": (rows, rows[:50]), "other": (rows + 1, rows[1:9])}
    runs = planned(X, Y, splits={name: kdjax.Split(*s) for name, s in splits.items()}).runs
    for run in runs:
        Auto().prepare(run.problem, ())
    assert len(built) == 2
    del runs, run
    gc.collect()
    assert not structure._shared


def test_with_every_label_and_no_teacher_no_row_is_read(monkeypatch):
    monkeypatch.delattr(structure, "digest")
    assert not len(Auto().prepare(planned(X, Y).runs[0].problem, ()).report.label_next)
