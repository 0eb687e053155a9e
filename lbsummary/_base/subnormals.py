"""A thread may have told its processor to take subnormal numbers for zero, as `torch.set_flush_denormal(True)` does.

Comparisons and bit patterns then disagree about them, so all measuring and merging turns that off while it runs. A new
thread inherits the setting.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_SMALLEST_NORMAL = sys.float_info.min


def are_flushed() -> bool:
    return not _SMALLEST_NORMAL / 2 > 0


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """The block runs in C's default floating-point environment."""
    if not are_flushed():
        yield
        return
    libc, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    default = ctypes.byref(ctypes.c_char.in_dll(libc, "_FE_DFL_ENV")) if sys.platform == "darwin" else None
    libc.fegetenv(saved)
    try:
        libc.fesetenv(default or ctypes.c_void_p(-1))
        yield
    finally:
        libc.fesetenv(saved)


def keeping(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """The function, run inside `kept()`, at next to no cost where that changes nothing."""

    @functools.wraps(function)
    def run(*arguments: _P.args, **options: _P.kwargs) -> _Result:
        if _SMALLEST_NORMAL / 2 > 0:
            return function(*arguments, **options)
        with kept():
            return function(*arguments, **options)

    return run
