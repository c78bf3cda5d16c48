"""kdjax's speed beside PyTorch and stock Flax. See docs/results/speed.md."""
