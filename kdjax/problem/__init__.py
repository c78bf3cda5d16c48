"""The rows, labels, classes and splits that a sweep learns from."""
