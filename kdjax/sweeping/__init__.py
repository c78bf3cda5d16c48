"""From a grid to its runs, and what makes two sweeps the same."""
