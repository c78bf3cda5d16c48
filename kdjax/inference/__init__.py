"""Infers each row's class from the teachers, the labels and the rows themselves, on the host.

This is the first half of method "auto"; docs/auto.md explains it.
"""
