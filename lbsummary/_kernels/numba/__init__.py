"""The compiled kernel: `kernel` calls the loops of the other modules, whose innermost is the vector code in `sweep`."""

from .kernel import NumbaKernel

__all__ = ["NumbaKernel"]
