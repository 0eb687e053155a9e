"""The private names of torch and JAX that measuring and launching rely on, each with what happens if it is gone.

Nothing here imports a framework. tests/backends/test_internals.py notices when one of the names changes.
"""

import functools
import sys
from typing import Any

from .notices import warn_now


def is_dtensor(value: object) -> bool:
    """The class has been public since torch 2.5, so its private module serves only 2.4, which no longer changes."""
    public: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    private: Any = getattr(sys.modules.get("torch.distributed._tensor"), "DTensor", ())
    return isinstance(value, (public, private))


def local_part(dtensor: Any) -> Any:
    """This rank's part of a DTensor. If the attribute is gone, the public method gives the same, a little slower."""
    local = getattr(dtensor, "_local_tensor", None)
    return dtensor.to_local() if local is None else local


def awaited(tensor: Any) -> Any:
    """The result of a collective that is still under way, or else the tensor itself.

    If the class is gone, such a tensor is like any other that wraps another: on the host it is refused with an error.
    """
    pending: Any = getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", ())
    return tensor.wait() if isinstance(tensor, pending) else tensor


def peaks_and_maxima(tensors: list[Any]) -> list[Any]:
    """Each tensor's greatest magnitude, and then each one's greatest value, in two launches.

    If the multi-tensor operations are gone, the results are the same, but each tensor takes launches of its own.
    """
    torch = sys.modules["torch"]
    if hasattr(torch, "_foreach_norm") and hasattr(torch, "_foreach_max"):
        return [*torch._foreach_norm(tensors, torch.inf), *torch._foreach_max(tensors)]
    _warn_once("this version of torch lacks _foreach_norm or _foreach_max, so find_nan is slower on its devices")
    return [tensor.abs().amax() for tensor in tensors] + [tensor.amax() for tensor in tensors]


def jax_place() -> tuple[int, int] | None:
    """This process's rank and the job's size, once `jax.distributed.initialize` has run.

    The public `process_count()` would start JAX's backends, and wait there for the other processes. If the state is
    gone, a job is recognised only by its launcher's variables.
    """
    try:
        state = sys.modules["jax._src.distributed"].global_state
        return None if state.client is None else (state.process_id, state.num_processes)
    except (KeyError, AttributeError):
        is_initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)
        if is_initialized is not None and is_initialized():
            _warn_once("this version of JAX does not tell lbsummary of its other processes: pass comm= to Summary")
        return None


def warn_of_loss(message: str) -> None:
    """Warn of a lost feature. It is printed where warnings are errors, as raising it would lose a record."""
    warn_now(message, may_raise=False)


_warn_once = functools.cache(warn_of_loss)
