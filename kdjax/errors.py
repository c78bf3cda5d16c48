"""The errors that kdjax raises on purpose."""


class InputError(ValueError):
    """Data, a teacher or a setting that kdjax cannot use.

    `teacher` and `row` (counted from 0) locate the fault, where it has a place.
    """

    def __init__(self, message: str, *, teacher: str | None = None, row: int | None = None):
        super().__init__(message)
        self.teacher = teacher
        self.row = row


class DivergedError(ArithmeticError):
    """A student was asked of a run whose loss or weights stopped being finite."""
