"""Keeps subnormal numbers from being taken for zero while tensors are measured and merged.

A thread may have told its processor to take subnormal numbers for zero, as `torch.set_flush_denormal(True)` does.
Comparisons and bit patterns then disagree about them. A new thread inherits the setting.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_SMALLEST_NORMAL = sys.float_info.min


def are_flushed() -> bool:
    return not _SMALLEST_NORMAL / 2 > 0


def keeping(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """The function, run in C's default floating-point environment."""

    @functools.wraps(function)
    def run(*arguments: _P.args, **options: _P.kwargs) -> _Result:
        if not are_flushed():
            return function(*arguments, **options)
        libc, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        libc.fegetenv(saved)
        try:
            libc.fesetenv(_default_environment(libc))
            return function(*arguments, **options)
        finally:
            libc.fesetenv(saved)

    return run


def _default_environment(libc: ctypes.CDLL) -> object:
    """C's FE_DFL_ENV, which is a macro."""
    if sys.platform == "darwin":
        return ctypes.byref(ctypes.c_char.in_dll(libc, "_FE_DFL_ENV"))
    return ctypes.c_void_p(-1)
