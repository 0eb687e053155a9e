"""Finding tensors, and looking at them without torch's transforms noticing."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_REHEARSALS = ("_shape_inference", "_forward_metadata_inference")  # As older and newer torch name it.


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif isinstance(value, torch.distributions.Distribution):
        yield from tensors_in(vars(value))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None))


def is_recomputing() -> bool:
    """Activation checkpointing runs the forward pass again, inside the backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_rehearsing() -> bool:
    """To learn its shapes, a pipeline stage first runs once on zeros, or on memory that was never written."""
    return _pipeline_frame(_REHEARSALS) is not None


def feeds_a_later_stage() -> bool:
    """Whether this forward pass is that of a pipeline stage other than the last."""
    frame = _pipeline_frame(("forward_one_chunk",))
    return frame is not None and not getattr(frame.f_locals.get("self"), "is_last", True)


def _pipeline_frame(names: tuple[str, ...]) -> FrameType | None:
    """A stage leaves no trace in its module, so only the stack tells."""
    frame: FrameType | None = sys._getframe() if "torch.distributed.pipelining" in sys.modules else None
    while frame is not None and frame.f_code.co_name not in names:
        frame = frame.f_back
    return frame


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Keeps our operations from dispatch modes: selective checkpointing expects the same ones in both passes."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def is_transformed(tensor: Tensor) -> bool:
    """Inside torch.vmap or torch.func.grad, a tensor has no values that could leave."""
    functorch: Any = torch._C._functorch
    return bool(functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor))
