"""The folder that a sweep is saved in, and the page and tables that report on it."""

from kdjax.report.folder import check_folder
from kdjax.report.latex import to_latex

__all__ = ["check_folder", "to_latex"]
