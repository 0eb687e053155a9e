"""The compiled kernel: `kernel` compiles and calls the `loops`, whose innermost one is the vector code in `sweep`."""

from .kernel import NumbaKernel

__all__ = ["NumbaKernel"]
