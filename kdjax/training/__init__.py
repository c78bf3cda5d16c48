"""The engine: one pure `step`, and the machinery that runs many of them at once."""
