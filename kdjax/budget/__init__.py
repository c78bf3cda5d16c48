"""Which rows the teachers are asked about: all that are needed, or what `queries=` allows."""
