"""The fused kernel for CUDA and ROCm. Importing it imports Triton."""

from .kernel import TritonKernel

__all__ = ["TritonKernel"]
