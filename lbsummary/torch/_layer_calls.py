"""What the probes want done around one layer in one step. Its gate sets that off, or else compiled code."""

import enum
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._kernels.norms import shared_reads
from . import _compat
from ._model import GradientCall, Layer, Output, Role, named_tensors_in, on_gradient_of, outputs_among, tensors_in
from ._omissions import Guard

_UNREAD = "in compiled code, only plain tensors and DTensors in tuples, lists, dicts and dataclasses are read"


class Sight(enum.Flag):
    """What a probe needs to see of a layer."""

    NOTHING = 0
    OUTPUTS = enum.auto()
    GRADIENTS = enum.auto()  # Of the outputs and taps that it sees.
    CROSSINGS = enum.auto()  # All that goes in and out, forwards and backwards.

    @classmethod
    def union(cls, sights: Iterable["Sight"]) -> "Sight":
        return functools.reduce(cls.__or__, sights, cls.NOTHING)


class Event:
    """What compiled code says of the tensors that it sends. A graph can hold a string, but no member of an Enum."""

    OUTPUT, TAP, GRADIENT = "output", "tap", "gradient"
    # The crossings. The last three are gradients: at the outputs, from the layer's own code, and from its caller's.
    ENTER, LEAVE, ARRIVING, LEAVING, LEAVING_CALLER = "enter", "leave", "arriving", "leaving", "leaving caller"


class Calls(NamedTuple):
    """What a probe wants done around a layer's forward pass."""

    before: Callable[[Any], None] | None = None  # Gets the arguments and the keyword arguments, as a pair.
    after: Callable[[Any], None] | None = None  # Gets what the layer returns, which is None after an exception.
    crossing: Callable[[str, Sequence[Tensor]], None] | None = None  # In compiled code, in place of those two.
    output: Callable[[Output], None] | None = None  # Gets each output, also in compiled code.


class LayerCalls:
    """The calls of all probes for one layer, each under its guard."""

    def __init__(
        self,
        layer: Layer,
        wanted: Sequence[tuple[Guard, Calls]],
        on_tap: Callable[[Layer, Output], None],
        have_one_output: set[str] | None = None,
    ) -> None:
        """`have_one_output` learns which layers return a lone tensor. Their inputs are then not looked at."""
        self.layer, self._on_tap = layer, on_tap
        self._have_one_output = set() if have_one_output is None else have_one_output
        self._needs_inputs = layer.name not in self._have_one_output
        self._before = [(guard, calls.before) for guard, calls in wanted if calls.before]
        self._after = [(guard, calls.after) for guard, calls in wanted if calls.after]
        self._crossing = [(guard, calls.crossing) for guard, calls in wanted if calls.crossing]
        self._output = [(guard, calls.output) for guard, calls in wanted if calls.output]
        self._output_guard = next((guard for guard, _ in self._output), None)
        self._inputs: dict[int, list[tuple[Tensor, object]]] = {}  # By thread, with their versions.
        self._followers: dict[str, list[list[GradientCall]]] = {}  # By suffix, for each call in compiled code.

    def enter(self, arguments: Any, options: Any) -> None:
        _tell(self._before, (arguments, options))
        if self._output_guard is not None and self._needs_inputs:
            with self._output_guard:  # Now, as the layer may add its outputs to a dict that it is given.
                inputs = tensors_in((arguments, options))
                self._inputs[threading.get_ident()] = [(tensor, _compat.version_of(tensor)) for tensor in inputs]

    def leave(self, returned: Any) -> None:
        with shared_reads:
            _tell(self._after, returned)
            inputs = self._inputs.pop(threading.get_ident(), [])
            if self._output_guard is not None:
                with self._output_guard:
                    for output in self._outputs_in(returned, inputs):
                        _tell(self._output, output)

    def inside(self, event: str, suffix: str, tensors: Sequence[Tensor]) -> None:
        """A gradient belongs to the latest output that has had none, as the backward pass goes in reverse."""
        if event == Event.GRADIENT:
            if tensors and (waiting := self._followers.get(suffix)):
                for follower in waiting.pop():
                    follower(tensors[0])
        elif event not in (Event.OUTPUT, Event.TAP):
            _tell(self._crossing, event, tensors)
        else:
            self._followers.setdefault(suffix, []).append(followers := list[GradientCall]())
            output = Output(suffix, tensors[0] if tensors else None, followers.append, _UNREAD)
            if event == Event.TAP:
                self._on_tap(self.layer, output)
            else:
                _tell(self._output, output)

    def output_of(self, suffix: str, tensor: Tensor, source: Tensor | None = None) -> Output:
        return Output(suffix, tensor, functools.partial(on_gradient_of, tensor), "", source)

    def _outputs_in(self, returned: Any, inputs: list[tuple[Tensor, object]]) -> list[Output]:
        source = next((tensor for tensor, _ in inputs), None)
        if isinstance(returned, Tensor):
            self._have_one_output.add(self.layer.name)
            return [self.output_of("", returned, source)]
        self._have_one_output.discard(self.layer.name)
        found = named_tensors_in(returned)
        if not found and not isinstance(returned, int | float | str | tuple | list | dict | None):
            cause = f"no tensor is found in an output of the class {type(returned).__name__}"
            return [Output("", None, lambda _: None, cause)]
        unchanged = {id(tensor) for tensor, version in inputs if _compat.version_of(tensor) == version}
        handed_on = [id(tensor) in unchanged for _, tensor in found]
        outputs = outputs_among(found, handed_on, self.layer.role is Role.LEAF)
        return [self.output_of(suffix, tensor, source) for suffix, tensor in outputs]


def _tell(calls: Sequence[tuple[Guard, Callable[..., None]]], *values: Any) -> None:
    for guard, call in calls:
        with guard:
            call(*values)
