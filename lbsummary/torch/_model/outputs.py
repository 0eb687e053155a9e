"""The tensors in what a layer takes and gives, the names of its outputs, and the way to their gradients."""

import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat

_DEEPEST_OBJECT = 3
_LONGEST_LIST_IN_AN_OBJECT = 256  # A longer one is a data set or a history, and no output.
_MARK = "lbsummary"  # In the metadata of autograd's nodes.
_UNCLAIMED = None, None
_NO_OUTPUTS = (nn.Module, type, types.ModuleType, types.FunctionType)

Named = list[tuple[str, Tensor]]  # Each name is the way into the containers, such as ".1" or ".logits".
GradientCall = Callable[[Tensor], None]


class Output(NamedTuple):
    """One tensor that a layer has given or tapped, whether in compiled code or not."""

    suffix: str  # What follows the layer's name in a tag. It is empty for the layer's main output.
    tensor: Tensor | None
    follow: Callable[[GradientCall], None]  # Has a function get the gradient, if one comes within the step.
    cause: str = ""  # Why there is no tensor.
    source: Tensor | None = None  # The layer's first input, where that is known.


def tensors_in(value: Any, thorough: bool = False) -> list[Tensor]:
    """The tensors in a layer's input or output.

    An object of any other class may be a cache or hold scratch memory. So its tensors count only where there are no
    others or, if `thorough`, where autograd has made them.
    """
    if isinstance(value, Tensor):
        return [value]
    found = [tensor for _, tensor in _walk(value, "", 0)]
    if found and not thorough:
        return found
    known = set(map(id, found))
    inner = (tensor for _, tensor in _walk(value, "", _DEEPEST_OBJECT) if id(tensor) not in known)
    return found + [tensor for tensor in inner if not found or tensor.grad_fn is not None]


def named_tensors_in(value: Any) -> Named:
    return _walk(value, "", 0) or _walk(value, "", _DEEPEST_OBJECT)


def traced_tensors_in(value: Any) -> Named:
    """Only through the containers that torch.compile is sure to trace."""
    return _walk(value, "", None)


def outputs_among(found: Named, handed_on: list[bool], is_leaf: bool) -> Named:
    """The outputs that are recorded, each with its suffix. torch.compile can trace this.

    Integers count only where there are no floats, and what is only handed on only where there is nothing else.
    A scalar is not the main output of a module with children, as it is mostly a loss.
    """
    if not found:
        return []
    tensors = [tensor for _, tensor in found]
    places = list(range(len(found)))
    places = [n for n in places if tensors[n].is_floating_point() or tensors[n].is_complex()] or places
    places = [n for n in places if not handed_on[n]] or places
    main, *_ = [n for n in places if is_leaf or tensors[n].dim() > 0] or places
    return [("", tensors[main])] + [found[n] for n in places if n != main]


def _walk(value: Any, name: str, depth: int | None, in_object: bool = False) -> Named:
    """`depth` is how many objects of unknown classes may yet be entered. With None, only the plainest containers are.

    torch's pytree would not do: it is private, and opens no dataclass or subclass of dict that is not registered.
    """
    if isinstance(value, Tensor):
        return [(name, value)]
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, (tuple, list, dict)) or (depth is not None and isinstance(value, Mapping)):
        if not in_object or len(value) <= _LONGEST_LIST_IN_AN_OBJECT:
            items = enumerate(value) if isinstance(value, (tuple, list)) else value.items()
    elif hasattr(type(value), "__dataclass_fields__") and not in_object:
        items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    elif depth is not None and isinstance(value, torch.distributions.Distribution):
        items = vars(value).items()
    elif depth and not isinstance(value, _NO_OUTPUTS):
        slots = [key for key, slot in vars(type(value)).items() if isinstance(slot, types.MemberDescriptorType)]
        items = [*getattr(value, "__dict__", {}).items(), *((key, getattr(value, key, None)) for key in slots)]
        depth, in_object = depth - 1, True
    inner = [(key, item) for key, item in items if not (item is None or isinstance(item, (int, float, str)))]
    return [found for key, item in inner for found in _walk(item, f"{name}.{key}", depth, in_object)]


def on_gradient_of(tensor: Tensor, call: GradientCall) -> None:
    """Have `call` get the gradient of the tensor as it is now, if it will have one. The hook goes with the graph.

    A view that is changed in place later drops out of the graph. Then its gradient is found at its base.
    """
    base = _compat.base_of(tensor)
    if base is None or base.grad_fn is None or base.numel() != tensor.numel() or tensor.grad_fn is None:
        _on_arrival(tensor, call)
        return
    has_changed, shape = _compat.change_detector(tensor), tensor.shape
    is_reshaped, strides, base_strides = tensor.is_contiguous() and base.is_contiguous(), tensor.stride(), base.stride()

    def at_view(gradient: Tensor) -> None:
        if not has_changed():
            call(gradient)

    def at_base(gradient: Tensor) -> None:
        if has_changed():
            with _compat.unobserved():
                if is_reshaped:
                    gradient = gradient.reshape(shape)
                else:
                    gradient = gradient.new_empty_strided(gradient.shape, base_strides).copy_(gradient)
                    gradient = gradient.as_strided(shape, strides)
            call(gradient)

    _on_arrival(tensor, at_view)
    _on_arrival(base, at_base)


def _on_arrival(tensor: Tensor, call: GradientCall) -> None:
    index = tensor.output_nr

    def hook(gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[index]) is not None and not _compat.is_transformed(gradient):
            call(gradient)

    if tensor.grad_fn is not None:
        tensor.grad_fn.register_prehook(hook)


def claim_nodes(ends: list[Tensor], step: object, follows: bool = True) -> Iterator[tuple[Any, list[int]]]:
    """Marks the autograd nodes that lead to `ends` and have no mark of this `step` yet, as those of one maker.

    Unless it `follows` them, only the last nodes are marked. It yields each node from which gradients leave that
    maker's code, with their places, and each parameter's node.
    """
    this_maker = object()
    waiting: list[Any] = [tensor.grad_fn for tensor in ends if tensor.grad_fn is not None]
    while waiting:
        node = waiting.pop()
        if is_claimed(node, step):
            continue
        node.metadata[_MARK] = step, this_maker
        leaving = []
        for index, (child, _) in enumerate(node.next_functions if follows else ()):
            if child is not None:
                its_step, maker = child.metadata.get(_MARK, _UNCLAIMED)
                if its_step is not step:
                    waiting.append(child)
                if hasattr(child, "variable") or (its_step is step and maker is not this_maker):
                    leaving.append(index)
        if leaving or hasattr(node, "variable"):
            yield node, leaving


def is_claimed(node: Any, step: object) -> bool:
    its_step, _ = node.metadata.get(_MARK, _UNCLAIMED)
    return its_step is step
