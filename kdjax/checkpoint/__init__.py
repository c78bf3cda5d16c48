"""Keeps a sweep's work: in memory, in a checkpoint, and among hosts. It knows runs as arrays."""
