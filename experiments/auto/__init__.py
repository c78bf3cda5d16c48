"""Trials of the default method, and its page of the manual."""
