"""Kernels in C++ for a CPU, called through JAX's foreign function interface."""
