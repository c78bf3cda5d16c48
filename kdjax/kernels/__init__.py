"""The LSTM recurrence: a scan for every platform, C++ for a CPU and a kernel for NVIDIA GPUs."""

from kdjax.kernels.cell import Cell
from kdjax.kernels.stack import lstm

__all__ = ["Cell", "lstm"]
