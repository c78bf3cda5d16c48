"""The folder that a sweep is saved in, and the page that reports on it."""

from kdjax.report.folder import check_folder

__all__ = ["check_folder"]
