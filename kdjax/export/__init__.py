"""The forms in which a student leaves the process."""

from kdjax.export.folder import check_destination

__all__ = ["check_destination"]
