"""Compiles loops that run without the GIL and allocate nothing, and keeps them in Numba's cache.

With a cold cache, all loops together take ten seconds or more. So `is_ready` rests before each compilation, until the
program's next step. The first step then waits for none, and no later one for more than one.
"""

import contextlib
import functools
import hashlib
import math
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from ..._base.internals import warn_of_loss

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

# Without Numba's runtime, a slice costs no atomic reference count. NumPy's error model checks for no zero divisor.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_LONGEST_REST = 60  # In seconds, for a program whose steps are not seen.
_loops: dict[tuple[Any, ...], Any] = {}
_readiness: dict[tuple[Any, ...], bool | None] = {}  # None for what is put off, and False for what has failed.
_rest_ends = time.monotonic() + _LONGEST_REST
_may_put_off = False  # Under the compiler's lock.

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


def is_ready(*call: Any) -> bool:
    """Whether this function, with these arguments, has all the loops that it asks of `compiled`.

    It loads those that are in the cache. Of the others it compiles one, unless it is resting.
    """
    global _may_put_off
    if call not in _readiness or (_readiness[call] is None and time.monotonic() >= _rest_ends):
        with global_compiler_lock:
            try:
                _may_put_off = True
                call[0](*call[1:])
                _readiness[call] = True
            except _PutOffError:
                _readiness[call] = None
            except numba.NumbaError as error:
                _readiness[call] = False
                warn_of_loss(f"Numba cannot compile a loop ({str(error)[:300]}). NumPy does its work, more slowly")
            finally:
                _may_put_off = False
    return bool(_readiness[call])


def end_rest() -> None:
    global _rest_ends
    _rest_ends = -math.inf


class _PutOffError(Exception):
    pass


def _compile(function: Any, signature: tuple[Any, ...]) -> Any:
    global _rest_ends
    # Numba numbers a function's cache files in order of arrival, so ranks that compile different variants at once
    # can swap them. A name for each signature, processor and source gives every variant files of its own.
    identity = (signature, numba.__version__, llvmlite.binding.get_host_cpu_features().flatten())
    variant = types.FunctionType(function.__code__, function.__globals__)
    is_named = is_cached = False
    with contextlib.suppress(Exception):  # The sources cannot be read, or there is nowhere to cache.
        digest = hashlib.sha256(repr(identity).encode() + _sources()).hexdigest()
        variant.__qualname__, is_named = f"{function.__name__}_{digest[:16]}", True
        is_cached = any(Path(numba.njit(cache=True)(variant).stats.cache_path).glob(f"*{variant.__qualname__}*.nbc"))
    if _may_put_off and not is_cached and time.monotonic() < _rest_ends:
        raise _PutOffError
    try:
        loop = numba.njit(signature, nogil=True, cache=is_named, **_OPTIONS)(variant)
    except Exception:  # The cache is read-only, full or damaged; a true compile error comes again.
        loop = numba.njit(signature, nogil=True, **_OPTIONS)(variant)
    if not is_cached:
        _rest_ends = time.monotonic() + _LONGEST_REST
    return loop


@functools.cache
def _sources() -> bytes:
    """Numba notices only a change to the file of the outermost function."""
    here = Path(__file__).parent
    shared = [here.parents[1] / "_stats" / f"{name}.py" for name in ("buckets", "histogram", "keys")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in (*sorted(here.glob("*.py")), *shared))).digest()
