"""Warnings about what a set of teachers cannot teach."""

import warnings

from scipy.sparse.csgraph import connected_components

from kdjax.training.stage import Problem


def warn_of_untaught_classes(problem: Problem, method: str) -> None:
    taught = problem.teachers.class_mask.sum(0)
    if untaught := [name for name, known in zip(problem.classes, taught, strict=True) if not known]:
        warnings.warn(
            f"No teacher knows the classes {untaught}, so method {method!r} cannot learn them. "
            "Method 'auto' learns them from their labels.",
            stacklevel=2,
        )


def warn_of_disjoint_teachers(problem: Problem) -> None:
    known = problem.teachers.class_mask
    if connected_components(known @ known.T, return_labels=False) > 1:
        warnings.warn(
            "Some teachers are disjoint: no shared class links them, so without labels nothing "
            "says which to believe for a row. Label a few rows, for method 'auto' or 'tc'.",
            stacklevel=2,
        )
