"""`queries=`: which rows the teachers are asked about, when there is a limit."""
