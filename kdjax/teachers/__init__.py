"""Black-box teachers: asking them, checking what they say, and aligning their classes."""

from kdjax.teachers.teacher import Teacher

__all__ = ["Teacher"]
