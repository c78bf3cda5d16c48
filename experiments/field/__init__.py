"""The default method beside simple baselines, on problems unlike the papers'."""
