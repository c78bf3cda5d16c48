"""Students, and the forms in which they leave the process."""

from kdjax.export.folder import check_destination
from kdjax.export.student import Student, load

__all__ = ["Student", "check_destination", "load"]
