"""A track: the steps of one model under one prefix. It carries out what the state machine asks for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from .._kernels.norms import shared_reads, stand_in_for
from . import _compat
from ._changes import Changes
from ._layer_calls import LayerCalls
from ._model import UNSCALED, Holding, Layer, Output, Part, Scale, Sharing
from ._model.optimizers import identity_of
from ._omissions import FAILURES, LeftOutError, Omissions
from ._probes import Probe, Scene
from ._steps import Moment, Pass, Phase, Reading, Step, Steps, Writing

_MOST_SINGLE_UPDATES = 8
_MAY_BE_PARTIAL = (
    "this Summary lacks other ranks of the job, so it cannot tell whether the gradients were averaged before they were "
    'applied by hand. Pass it comm="world" on every rank, or comm="self" for a model that is this rank\'s alone'
)


class Host(Protocol):
    """What all tracks of a watcher share."""

    omissions: Omissions

    def open_scene(self, track: Track, step: Step) -> tuple[Scene, list[Probe]]: ...

    def before_writing(self, track: Track, writing: Writing) -> None: ...

    def close_scene(self, track: Track) -> None: ...

    def optimizers(self) -> Mapping[Hashable, Collection[str]]: ...


@dataclass
class _PutOff:
    """Updates in the backward pass under way that the machine has not been told of."""

    parts: dict[str, Part | Exception | None] = field(default_factory=dict)  # Their values only have the right norm.
    optimizer: Optimizer | None = None  # It stands for all.
    latest: Optimizer | None = None  # To begin its step, also if that is another model's.


class Track:
    """The `Program` of one state machine, with the scene and the probes of its open step."""

    scene: Scene
    _changes: Changes

    def __init__(self, host: Host, prefix: str, first_number: int | None) -> None:
        self.prefix, self._host = prefix, host
        self.steps = Steps(self, first_number)
        self.probes: list[Probe] = []
        self._listeners: dict[object, list[tuple[str, Callable[..., None]]]] = {}  # By event.
        self.is_plainly_applied = False  # Whether the optimizer that is stepping takes the gradients as they are.
        self.puts_updates_off = False
        self._put_off, self._updates = _PutOff(), 0
        self._have_one_output: set[str] = set()
        self.ran: set[str] = set()  # The layers that were seen to run in this step.
        self._calls: dict[nn.Module, LayerCalls | None] = {}
        self._has_identities = False
        self._earlier_scales: tuple[Scale, dict[str, Scale]] = UNSCALED, {}
        self._last_written: tuple[Scene, list[Probe], Writing] | None = None

    def tell(self, event: Callable[..., None], *arguments: Any) -> None:
        """`event` is a method of `Probe`."""
        if (listeners := self._listeners.get(event)) is None:
            listeners = self._listeners[event] = self._listeners_to(event)
        with shared_reads:
            for subject, listener in listeners:
                try:
                    listener(*arguments)
                except FAILURES as error:
                    self._host.omissions.add(subject, error)

    def calls_at(self, module: nn.Module) -> LayerCalls | None:
        """What the probes want done around a module's calls."""
        if module not in self._calls:
            layer = self.scene.model.layer_at.get(module)
            self._calls[module] = None if layer is None else self._calls_for(layer)
        return self._calls[module]

    def awaited_layers(self) -> list[Layer]:
        """Those whose absence leaves a gap in what the step records."""
        probes = [probe for probe in self.probes if probe.needs_all_layers]
        layers = self.scene.model.layers
        return [layer for layer in layers if any(any(calls) for probe in probes for calls in probe.calls_for(layer))]

    def tap(self, layer: Layer, output: Output) -> None:
        self.tell(Probe.on_tap, layer, output)

    def begin_backward(self, scale: Scale | None) -> bool:
        """`scale` is None if no scaler has scaled its loss. Returns whether the pass belongs to a step."""
        earlier = self.steps.step
        is_read = earlier is not None and any(one.moment <= Moment.CLIPPING for one in earlier.readings)
        was_updated = earlier is not None and bool(earlier.updaters)
        if not self.steps.begin_backward():
            return False
        scene = self.scene
        if scale is None:  # A penalty's own backward pass changes no gradient.
            scale = UNSCALED if was_updated else scene.scale
        self._earlier_scales = scene.scale, scene.scales
        if scene.step is earlier and (is_read or not scene.scale.is_one):
            self._changes.mark_gradients(scene.model.holdings)
        scene.scale, scene.scales = scale, {}
        self._put_off, self._updates, self.puts_updates_off = _PutOff(), 0, False
        self.tell(Probe.begin_backward)
        return True

    def note_update(self, puts_off: bool) -> None:
        """Each parameter may have an optimizer of its own that steps in the backward pass. After the first few, and if
        only their gradients' norms are wanted, they are all taken for one update, as the pass ends.
        """
        self._updates += 1
        step = self.steps.step
        is_in_backward = step is not None and step.phase is Phase.BACKWARD and not self.scene.is_recorded
        self.puts_updates_off = puts_off and is_in_backward and self._updates >= _MOST_SINGLE_UPDATES

    def put_off(self, optimizer: Optimizer) -> None:
        model, put_off = self.scene.model, self._put_off
        put_off.latest = optimizer
        for holding in model.stepped_by(optimizer):
            put_off.optimizer = optimizer
            try:
                with _compat.unobserved():
                    part = holding.gradient(model.sharing)
                    put_off.parts[holding.name] = part and Part(stand_in_for(part.values), *part[1:])
            except FAILURES as error:
                put_off.parts[holding.name] = error.with_traceback(None)

    def has_put_off(self, optimizer: object) -> bool:
        return self.puts_updates_off and optimizer is self._put_off.latest

    def end_backward(self) -> None:
        self._catch_up()
        steps, scene, untouched = self.steps, self.scene, self._changes.take_untouched()
        scale, scales = self._earlier_scales
        scene.scales = {name: scales.get(name, scale) for name in untouched}
        self._changes.note_backward(scene.model.holdings, may_move=steps.updates_by_hand or not steps.stepped)
        self.tell(Probe.end_backward)
        steps.end_backward(untouched)

    def write_late(self, noted: Pass) -> None:
        """Add a loss to the step before the open one."""
        if self._last_written is not None:
            scene, probes, writing = self._last_written
            late = writing._replace(is_first=False, passes=[noted], strays=[], gradients={}, errors={})
            for probe in probes:
                probe.write(late)
            scene.hand_over()

    # What the machine asks for.

    def begin(self, step: Step) -> None:
        self.probes, self.ran, self._calls, self._has_identities = [], set(), {}, False
        self.scene, self.probes = self._host.open_scene(self, step)
        self._listeners = {}
        self._changes = Changes(self.scene.model.trainable)

    def read_weights(self, step: Step) -> None:
        if _compat.is_inside_transform():
            return
        scene, sharing = self.scene, self.scene.model.sharing
        if sharing.is_unknown and sharing.ranks > 1 and not self._has_identities:
            self._has_identities = step.has_training
            looks_again = scene.is_recorded or scene.is_compared
            with _compat.unobserved():
                scene.identities.take(scene.model.holdings, sharing, step.has_training, looks_again, scene.age)
        self.tell(Probe.on_weights)

    def read_gradients(self, reading: Reading, names: Collection[str]) -> None:
        scene, parts, put_off = self.scene, dict[str, Part](), self._put_off.parts
        model, sharing, is_synced = scene.model, scene.model.sharing, scene.model.is_synced
        reading.is_applied = reading.moment is Moment.UPDATE and self.is_plainly_applied
        is_alone, is_scaled = sharing.ranks == 1 and not scene.own_prefix, bool(scene.scales) or not scene.scale.is_one
        with _compat.unobserved():
            for name in names:
                holding = model.holding_named[name]
                try:
                    part = put_off[name] if name in put_off else holding.gradient(sharing)
                    if part is None:
                        continue
                    if isinstance(part, Exception):
                        raise part
                    if is_alone or _is_whole(holding, part, sharing, is_synced):
                        reading.whole.add(name)
                    elif scene.own_prefix and reading.moment not in (Moment.CLIPPING, Moment.UPDATE):
                        raise LeftOutError(_MAY_BE_PARTIAL)
                    if is_scaled and not holding.knows_scale:
                        part = part._replace(scale=scene.scales.get(name, scene.scale))
                    parts[name] = part
                except FAILURES as error:
                    reading.errors[name] = error.with_traceback(None)
        reading.found.update(parts)
        if parts:
            self.tell(Probe.on_gradients, reading, parts)

    def write(self, writing: Writing) -> None:
        self._host.before_writing(self, writing)
        self.tell(Probe.write, writing)
        self.scene.hand_over()
        self._last_written = self.scene, self.probes, writing._replace(passes=[], strays=[], gradients={})

    def end(self, step: Step) -> None:
        if step.has_backward and not step.updaters and (moved := self._changes.moved()):
            self.tell(Probe.after_update_by_hand, moved)
        self.tell(Probe.end)
        self._host.close_scene(self)
        self.probes, self._calls, self._listeners = [], {}, {}
        self._put_off, self.puts_updates_off = _PutOff(), False

    def parameters(self) -> Collection[str]:
        return self.scene.model.holding_named.keys()

    def optimizers(self) -> Mapping[Hashable, Collection[str]]:
        return self._host.optimizers()

    def has_new_gradients(self) -> bool:
        return self._changes.has_new_gradients()

    def has_moved(self, may_wait: bool) -> bool:
        return self._changes.has_moved(may_wait)

    def is_cleared(self, may_wait: bool) -> bool:
        return self._changes.is_cleared(self.scene.model.holdings, may_wait)

    def _catch_up(self) -> None:
        optimizer, names = self._put_off.optimizer, list(self._put_off.parts)
        self.puts_updates_off = False
        if optimizer is not None:
            self.steps.begin_update(identity_of(optimizer), names)
            self.tell(Probe.before_update, optimizer, [self.scene.model.holding_named[name] for name in names])
            self.steps.end_update(identity_of(optimizer), names)
        self._put_off = _PutOff()

    def _listeners_to(self, event: Callable[..., None]) -> list[tuple[str, Callable[..., None]]]:
        name = event.__name__
        probes = [probe for probe in self.probes if getattr(type(probe), name) is not event]
        return [(probe.subject, getattr(probe, name)) for probe in probes]

    def _calls_for(self, layer: Layer) -> LayerCalls:
        guard = self._host.omissions.guard
        wanted = [(guard(probe.subject), calls) for probe in self.probes for calls in probe.calls_for(layer)]
        return LayerCalls(layer, wanted, self.tap, None if self.scene.is_recorded else self._have_one_output)


def _is_whole(holding: Holding, part: Part, sharing: Sharing, is_synced: bool) -> bool:
    """Whether the program has no need to average it. Otherwise only a comparison of the ranks' copies can tell."""
    if holding.is_sharded or holding.knows_scale:
        return True
    if (claim := sharing.claims.get(id(holding.parameter))) is not None and claim.is_copy:
        return is_synced
    return part.piece is None and not sharing.is_unknown
