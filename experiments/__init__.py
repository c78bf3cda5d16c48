"""The papers' experiments. Run one from the checkout, as `python -m experiments.<name>`."""
