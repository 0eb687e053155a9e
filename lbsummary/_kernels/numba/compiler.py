"""Compiles loops that run without the GIL and allocate nothing, and keeps them in Numba's cache."""

import functools
import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

# Without Numba's runtime, a slice costs no atomic reference count. NumPy's error model checks for no zero divisor.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_loops: dict[tuple[Any, ...], Any] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def part_of_a_loop(function: Function) -> Function:
    """Lets compiled code call the function."""
    register_jitable(**_OPTIONS)(function)
    return function


def vector(dtype: Any, writable: bool = False) -> Any:
    """The type of a contiguous vector."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C", readonly=not writable)


def compiled(function: Any, *signature: Any) -> Any:
    """The function for arguments of these types. Threads that ask at once wait for one compilation."""
    with global_compiler_lock:
        if (function, signature) not in _loops:
            _loops[function, signature] = _compile(function, signature)
        return _loops[function, signature]


def is_cached(function: Any, *signature: Any) -> bool:
    """Whether `compiled` would only have to load it."""
    try:
        variant = _variant(function, signature)
        folder = Path(numba.njit(cache=True)(variant).stats.cache_path)
        return any(folder.glob(f"*{variant.__qualname__}*.nbc"))
    except (OSError, RuntimeError):  # The sources cannot be read, or there is nowhere to cache.
        return False


def _compile(function: Any, signature: tuple[Any, ...]) -> Any:
    try:
        return numba.njit(signature, nogil=True, cache=True, **_OPTIONS)(_variant(function, signature))
    except Exception:  # The cache is missing, read-only, full or damaged. A true compile error comes again.
        return numba.njit(signature, nogil=True, **_OPTIONS)(function)


def _variant(function: Any, signature: tuple[Any, ...]) -> Any:
    """A copy of the function, with a name of its own for this signature, processor and source.

    Numba numbers a function's cache files in order of arrival. Under one name, ranks that compile different variants at
    once could swap them.
    """
    identity = (signature, numba.__version__, llvmlite.binding.get_host_cpu_features().flatten())
    digest = hashlib.sha256(repr(identity).encode() + _sources()).hexdigest()
    variant = types.FunctionType(function.__code__, function.__globals__)
    variant.__qualname__ = f"{function.__name__}_{digest[:16]}"
    return variant


@functools.cache
def _sources() -> bytes:
    """Numba notices only a change to the file of the outermost function."""
    here = Path(__file__).parent
    shared = [here.parents[1] / "_stats" / f"{name}.py" for name in ("buckets", "histogram", "keys")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in (*sorted(here.glob("*.py")), *shared))).digest()
