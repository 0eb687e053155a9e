"""A track: the steps of one model under one prefix. It carries out what the state machine asks for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Protocol

from torch import nn

from .._kernels.norms import shared_reads
from . import _compat
from ._changes import Changes
from ._layer_calls import LayerCalls
from ._model import UNSCALED, Holding, Layer, Output, Part, Scale
from ._omissions import FAILURES, Guard, LeftOutError, Omissions
from ._probes import Probe, Scene
from ._steps import Moment, Pass, Reading, Step, Steps, Writing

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


class Track:
    """The `Program` of one state machine, with the scene and the probes of its open step."""

    scene: Scene
    _changes: Changes

    def __init__(self, host: Host, prefix: str, first_number: int | None) -> None:
        self.prefix, self._host = prefix, host
        self.steps = Steps(self, first_number)
        self.probes: list[Probe] = []
        self._listeners: dict[object, list[tuple[Guard, Callable[..., None]]]] = {}  # By event.
        self.is_plainly_applied = False  # Whether the optimizer that is stepping takes the gradients as they are.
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
            for guard, listener in listeners:
                with guard:
                    listener(*arguments)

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
        scale = scale or (
            UNSCALED if was_updated else scene.scale
        )  # A penalty's own backward pass changes no gradient.
        self._earlier_scales = scene.scale, scene.scales
        if scene.step is earlier and (is_read or not scene.scale.is_one):
            self._changes.mark_gradients(scene.model.holdings)
        scene.scale, scene.scales = scale, {}
        self.tell(Probe.begin_backward)
        return True

    def end_backward(self) -> None:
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
        self._changes = Changes(self.scene.model.holdings)

    def read_weights(self, step: Step) -> None:
        if _compat.is_inside_transform():
            return
        scene, sharing = self.scene, self.scene.model.sharing
        if sharing.is_unknown and sharing.ranks > 1 and not self._has_identities:
            self._has_identities = step.has_training
            looks_again = scene.is_recorded or scene.is_compared
            with _compat.unobserved():
                scene.identities.take(scene.model.holdings, sharing, step.has_training, looks_again)
        self.tell(Probe.on_weights)

    def read_gradients(self, reading: Reading, names: Collection[str]) -> None:
        model, parts = self.scene.model, dict[str, Part]()
        has_optimizer = reading.moment in (Moment.CLIPPING, Moment.UPDATE)
        is_synced = model.is_synced
        reading.is_applied = reading.moment is Moment.UPDATE and self.is_plainly_applied
        with _compat.unobserved():
            for name in names:
                holding = model.holding_named[name]
                try:
                    if (part := self._gradient_of(holding)) is None:
                        continue
                    if self._is_whole(holding, part, is_synced):
                        reading.whole.add(name)
                    elif self.scene.own_prefix and not has_optimizer:
                        raise LeftOutError(_MAY_BE_PARTIAL)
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

    def parameters(self) -> Collection[str]:
        return self.scene.model.holding_named.keys()

    def optimizers(self) -> Mapping[Hashable, Collection[str]]:
        return self._host.optimizers()

    def has_new_gradients(self) -> bool:
        return self._changes.has_new_gradients(self.scene.model.holdings)

    def has_moved(self, may_wait: bool) -> bool:
        return self._changes.has_moved(may_wait)

    def is_cleared(self, may_wait: bool) -> bool:
        return self._changes.is_cleared(self.scene.model.holdings, may_wait)

    def _listeners_to(self, event: Callable[..., None]) -> list[tuple[Guard, Callable[..., None]]]:
        name, guard = event.__name__, self._host.omissions.guard
        probes = [probe for probe in self.probes if getattr(type(probe), name) is not event]
        return [(guard(probe.subject), getattr(probe, name)) for probe in probes]

    def _calls_for(self, layer: Layer) -> LayerCalls:
        guard = self._host.omissions.guard
        wanted = [(guard(probe.subject), calls) for probe in self.probes for calls in probe.calls_for(layer)]
        return LayerCalls(layer, wanted, self.tap)

    def _gradient_of(self, holding: Holding) -> Part | None:
        scene = self.scene
        part = holding.gradient(scene.model.sharing)
        if part is None or holding.knows_scale:
            return part
        scale = scene.scales.get(holding.name, scene.scale)
        return part if scale.is_one else part._replace(scale=scale)

    def _is_whole(self, holding: Holding, part: Part, is_synced: bool) -> bool:
        """Whether the program has no need to average it. Otherwise only a comparison of the ranks' copies can tell."""
        sharing = self.scene.model.sharing
        if holding.is_sharded or holding.knows_scale or (sharing.ranks == 1 and not self.scene.own_prefix):
            return True
        if (claim := sharing.claims.get(holding.parameter)) is not None and claim.is_copy:
            return is_synced
        return part.piece is None and not sharing.is_unknown
