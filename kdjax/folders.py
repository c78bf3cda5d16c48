"""The names in an output folder."""

CHECKPOINT = "checkpoint"
PAGE = "report.html"
RUNS = "runs.csv"
SETTINGS = "settings.json"
STUDENT = "student"
