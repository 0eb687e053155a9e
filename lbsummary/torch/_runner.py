"""Runs a watcher: it hears what the program does, and tells that to the track that it concerns.

Gates show the passes, hooks on their outputs the backward passes, and `_signals` the rest.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base import dynamo, launcher
from .._base.notices import Notices
from .._flushing import Plugin
from .._kernels import Soon
from .._records import Record
from .._session import Recorder
from . import _compat, _signals, _taps
from ._changes import spread
from ._coverage import Coverage
from ._layer_calls import LayerCalls, Sight
from ._model import UNSCALED, Engine, Holding, Model, Scale, Wrappers, tensors_in, zero
from ._model.identities import Identities
from ._model.optimizers import Optimizers, count_of, identity_of, is_torchs_own
from ._omissions import FAILURES, Omissions
from ._options import Options
from ._probes import Instrument, Probe, Scene
from ._schedule import Schedule
from ._steps import Pass, Phase, Step, Writing
from ._track import Track
from ._unseen import warn_of_unseen_layers
from ._vitals import LOSS_NOTES

_EVERYTHING = "all that watch records"
_MOST_SENTRIES = 4


class _Thread(threading.local):
    """Where one thread is."""

    is_inside = False  # In a call into the model.
    track: Track | None = None  # The one that looks at that call.
    counted: Pass | None = None


class Runner:
    """Runs a watcher whose Summary is no dummy. The model's gates keep it alive."""

    def __init__(self, root: nn.Module, recorder: Recorder, options: Options, notices: Notices) -> None:
        self.omissions = Omissions(recorder, notices)
        self.on_new_step: Callable[[int, str], None] = lambda _number, _prefix: None  # It may raise.
        self.only_surrounds: Callable[[nn.Module], bool] = lambda _: False  # Whether a call only surrounds the passes.
        self.is_active = True
        self.root, self.prefix = root, options.prefix
        self._recorder, self._options, self._notices = recorder, options, notices
        self._instruments: list[Instrument] = []
        self._wrappers, self._optimizers, self._identities = Wrappers(), Optimizers(), Identities()
        self._coverage, self._thread, self._lock = Coverage(self), _Thread(), threading.RLock()
        self._main = self._track = Track(self, "", recorder.resume_step)
        self._tracks = {"": self._main}
        self._before_block: Track = self._main
        self._scaler = options.scaler
        self._unannounced: tuple[int, str] | None = None
        self._schedule = Schedule(options.every)
        self._graph: Any = None
        self._stance = contextlib.ExitStack()
        self._is_eager = self._is_busy = False
        self._backward: int | None = None  # The number of the backward pass under way.
        self._evaluated: dict[int, list[Pass]] = {}  # Passes in eval() that the latest backward pass has reached.
        self._sentries = contextlib.ExitStack()
        self._model: Model | None = None
        self._place_in_job = 0, 1  # The rank and the size, as they were when the model was walked.
        self._is_model_checked = False  # By a backward pass of the latest step.
        recorder.plugins.add(_FlushHook(self._before_flush))

    def start(self, instruments: list[Instrument]) -> None:
        self._instruments = instruments
        if self._options.compiled == "graph":  # At once, as the model may be compiled before the first step.
            from ._graph import GraphHooks

            self._graph = GraphHooks(self)
        with self._acting():
            self._choose_stance(self._main.steps.next_number)
            self._coverage.cover_all(self._current_model())
        _taps.listeners.add(self)

    def remove(self, warns: bool = True) -> None:
        """Write the open steps, and leave nothing behind."""
        if not self.is_active:
            return
        self._finish(warns)
        self.is_active = False
        self._coverage.remove()
        self._sentries.close()
        self._stance.close()
        self._wrappers.remove()
        if self._graph is not None:
            self._graph.remove()
        _taps.listeners.discard(self)
        _signals.stop_listening(self)
        self._model, self._tracks = None, {}

    def __del__(self) -> None:
        """The program has dropped its model, and the last step is still open."""
        if getattr(self, "_tracks", None):
            self.remove(warns=False)

    def leave_to_blocks(self) -> None:
        """Another watcher counts this model's steps from now on."""
        with self._acting():
            self._main.steps.close()
            self._main.steps.needs_blocks = True

    # What the program says.

    def tell(self, number: int, prefix: str, masks: Sequence[Tensor]) -> None:
        with self._acting():
            if prefix not in self._tracks:
                self._tracks[prefix] = Track(self, prefix, number)
            self._before_block, self._track = self._track, self._tracks[prefix]
            self._choose_stance(number)
            self._track.steps.tell(number)
            self.use_masks(masks)
        self._announce_step()

    def use_masks(self, masks: Sequence[Tensor]) -> None:
        if self._track.steps.step is not None and self._track.scene.is_recorded:
            with _compat.unobserved():
                self._track.scene.masks = [mask != 0 for mask in masks]

    def enter_block(self) -> None:
        with self._acting():
            if self._track.steps.step is not None:
                self._track.steps.enter_block()

    def leave_block(self, has_failed: bool) -> None:
        track = self._track
        if not self.is_active:
            return
        with self._acting():
            self._thread.is_inside = self._thread.is_inside and not has_failed
            track.steps.leave_block(has_failed, reads=not self._options.is_for_a_trainer)
            track.tell(Probe.end_block, has_failed)
            step = track.steps.step
            if step is not None and not has_failed:
                self._warn_of_unseen_layers(track)
                track.steps.write_if_done()
            if step is None or not step.has_backward:  # Else its update and its loss may follow.
                self._leave_prefix()

    def _leave_prefix(self) -> None:
        self._track = self._before_block if self._before_block.steps.awaits_update else self._main

    def add_loss(self, loss: Soon[float], weight: Soon[float], requires_grad: bool) -> None:
        with self._acting():
            track = self._track
            if not requires_grad and track.steps.is_loss_late:
                (late := Pass(None, True, None)).note(LOSS_NOTES, (loss, weight))
                track.write_late(late)
            elif (found := track.steps.pass_for_loss(requires_grad, torch.is_grad_enabled())) is not None:
                found.note(LOSS_NOTES, (loss, weight))
                track.steps.write_if_done()

    # The passes.

    def enter(self, module: nn.Module, inputs: Any, is_compiled: bool) -> Any:
        thread = self._thread
        is_outermost = not thread.is_inside
        if is_outermost:
            if self.only_surrounds(module):
                return None
            thread.track = thread.counted = None
            with self._acting():
                self._begin_call(module, inputs)
            self._announce_step()
            thread.is_inside = True
        is_seen = thread.track is not None and self._graph is None and not is_compiled  # A graph has hooks of its own.
        calls = self.calls_at(module) if is_seen else None
        if calls is not None:
            calls.enter(*inputs)
        return None if calls is None and not is_outermost else (calls, is_outermost)

    def leave(self, entered: tuple[LayerCalls | None, bool], output: Any, has_failed: bool) -> None:
        calls, is_outermost = entered
        if not is_outermost and calls is not None:
            calls.leave(output)
            return
        thread = self._thread
        try:
            if calls is not None:
                calls.leave(output)
        finally:
            thread.is_inside = False
        if (track := thread.track) is not None and not _compat.is_recomputing():
            with self._acting():
                self._end_call(track, thread.counted, output, has_failed)

    def calls_at(self, module: nn.Module) -> LayerCalls | None:
        """What is to be done around a layer's call. Compiled code may run outside any call that was seen."""
        track = self._thread.track if self._thread.is_inside else self._track_of_unseen_call(module)
        if track is None or track.steps.step is None or (calls := track.calls_at(module)) is None:
            return None
        track.ran.add(calls.layer.name)
        return calls

    def tap(self, module: nn.Module, suffix: str, tensor: Tensor) -> None:
        if self._model is None or (layer := self._model.layer_of(module)) is None:
            return
        track = self._thread.track if self._thread.is_inside else self._track_of_unseen_call(module)
        if track is not None and track.steps.step is not None and track.scene.is_recorded:
            track.tap(layer, LayerCalls(layer, [], track.tap).output_of(suffix, tensor))

    def _begin_call(self, module: nn.Module, inputs: Any) -> None:
        thread, track = self._thread, self._track
        if self._recorder.closed or _compat.is_rehearsing() or _is_capturing():
            return
        if _compat.is_recomputing():
            self._notice_backward()
            thread.track = track if track.steps.step is not None else None
            return
        is_training = _compat.is_recorded_by_autograd(module)
        if is_training:
            self._wrappers.note(_compat.running_ddp())
            self._coverage.note_entry(module)
            if track.steps.step is not None and track.steps.step.has_block and not track.steps.in_block:
                track = self._track = self._main  # A block's prefix does not last for the passes after it.
        thread.counted = track.steps.begin_pass(module, is_training, not module.training)
        if thread.counted is not None or (track.steps.in_block and track.steps.step is not None):
            thread.track = track
            self._coverage.cover_step(track.scene, self._instruments)
            track.tell(Probe.begin_pass, thread.counted, inputs)
        elif not (track.steps.awaits_update or track.steps.awaits_backward):
            self._coverage.cover_entries()

    def _end_call(self, track: Track, counted: Pass | None, output: Any, has_failed: bool) -> None:
        if counted is not None:
            if counted.is_training and not has_failed:
                self._follow(counted, output, can_stray=not track.steps.in_block)
            track.steps.end_pass(counted, has_failed)
        if has_failed:
            track.tell(Probe.pause, True)

    def _follow(self, counted: Pass, output: Any, can_stray: bool) -> None:
        """Have the backward pass say when it reaches the output, or the base of a view that is changed in place."""
        tensors = [tensor for tensor in tensors_in(output) if not _compat.is_transformed(tensor)]
        bases = [base for tensor in tensors if (base := _compat.base_of(tensor)) is not None]
        nodes = {tensor.grad_fn for tensor in (*tensors, *bases)}
        call = _on_evaluated if can_stray and counted.is_in_eval_mode else _on_backward
        hook = functools.partial(call, weakref.ref(self), counted)
        for node in nodes:
            if node is not None:
                node.register_prehook(hook)
                counted.is_reached, counted.has_graph = not can_stray, weakref.ref(hook)

    def _track_of_unseen_call(self, module: nn.Module) -> Track | None:
        track = self._track
        if not _compat.is_recomputing() and not self._recorder.closed:
            with self._acting():
                self._thread.counted = track.steps.pass_of_unseen_call(_compat.is_recorded_by_autograd(module))
            self._announce_step()
            if self._thread.counted is None and not track.steps.in_block:
                return None
        return track

    def _current_pass(self, track: Track) -> Pass | None:
        if _compat.is_recomputing():
            return track.steps.pass_for_notes(is_training=True) if track.steps.awaits_update else None
        return self._thread.counted

    # The backward passes.

    def _notice_backward(self) -> None:
        """From inside a backward pass. A checkpoint's nested one belongs to the one around it."""
        track, number = self._track, _compat.backward_pass()
        is_noticed = track.steps.step is not None and track.steps.step.phase is Phase.BACKWARD
        if is_noticed and self._backward is not None and number >= self._backward:
            return
        if self._recorder.closed or _is_capturing():
            return
        if track.steps.step is not None:  # Lazy modules come about in a pass, and torch.func swaps parameters for one.
            track.scene.model, self._is_model_checked = self._current_model(), True
        scaler, scale = self._present_scaling()
        if not track.begin_backward(scale):
            return
        self._coverage.has_trained, self._backward = True, number
        track.scene.scaler = self._scaler = self._options.scaler or scaler or self._scaler
        for evaluated in self._evaluated.pop(number, ()):
            evaluated.is_reached = True
        self._coverage.cover_step(track.scene, self._instruments)
        _compat.after_backward(functools.partial(_on_backward_end, weakref.ref(self), track))

    def _notice_evaluated(self, reached: Pass) -> None:
        """A pass in eval() may be asked only for its input's gradient. It counts once a parameter gets one."""
        number = _compat.backward_pass()
        if self._backward is not None and self._track.steps.step and self._track.steps.step.phase is Phase.BACKWARD:
            reached.is_reached = True
        else:
            self._evaluated = {number: [*self._evaluated.get(number, ()), reached]}

    def _present_scaling(self) -> tuple[Any, Scale | None]:
        """The scaler of the backward pass under way, and its factor."""
        engines = [] if self._model is None else self._model.engines
        for engine in engines:
            if (known := zero.scaler_of(engine)) is not None:
                return known, Scale(known.scale)
        scaling = _signals.present_scaling()
        return (None, None) if scaling is None else (scaling.scaler, scaling.scale)

    def _backward_scale(self) -> Scale:
        _, scale = self._present_scaling()
        return scale or UNSCALED

    def _end_backward(self, track: Track) -> None:
        self._backward = None
        if track.steps.step is not None:
            track.end_backward()

    # What `_signals` tells.

    def before_clipping(self, gradients: Sequence[Tensor] | nn.Module) -> None:
        with self._acting():
            for track in self._awaiting():
                model = track.scene.model
                if isinstance(gradients, nn.Module):
                    is_ours = any(module in model.nodes for module in gradients.modules())
                    track.steps.clip(model.holding_named.keys() if is_ours else ())
                else:
                    given = set(map(id, gradients))
                    track.steps.clip([one.name for one in model.holdings if id(one.parameter.grad) in given])

    def before_shadowing(self, ddp: nn.Module) -> None:
        with self._acting():
            if self._model is not None and any(module in self._model.nodes for module in ddp.modules()):
                self._track.steps.pass_over()

    def before_engine(self, engine: Any) -> None:
        self._wrappers.note(engine)

    def before_closure(self, optimizer: Optimizer, is_call: bool) -> None:
        with self._acting():
            if not (holdings := self._holdings_of(optimizer)):
                return
            if is_call:
                self._track.steps.begin_closure()
            else:  # With gradients at hand, it may move the weights before it calls the closure, as SAM does.
                for track in self._awaiting():
                    track.tell(
                        Probe.before_update, optimizer, [one for one in holdings if one.parameter.grad is not None]
                    )

    def after_closure(self, optimizer: Optimizer, has_failed: bool) -> None:
        if not has_failed:
            self.before_update(optimizer)
        with self._acting():
            if self._holdings_of(optimizer):
                self._track.steps.end_closure()

    def before_update(self, optimizer: Optimizer | Engine) -> None:
        if self._track.puts_updates_off and isinstance(optimizer, Optimizer) and _compat.is_recomputing():
            with self._lock:
                self._track.put_off(optimizer)
            return
        with self._acting():
            if not (holdings := self._holdings_of(optimizer)):
                return
            if _compat.is_recomputing():  # Each parameter may have an optimizer that steps in the backward pass.
                self._notice_backward()
            names = [holding.name for holding in holdings]
            self._optimizers.note(optimizer, names)
            if self._recorder.size == 1 or (self._model is not None and self._model.sharing.is_parallel):
                self._schedule.note_turn(names[0])
            for track in self._awaiting() or [self._track]:
                track.is_plainly_applied = is_torchs_own(optimizer)
                count = count_of(optimizer) if track.steps.is_number_open else None
                if track.steps.begin_update(identity_of(optimizer), names, count) and not isinstance(optimizer, Engine):
                    track.tell(Probe.before_update, optimizer, holdings)

    def after_update(self, optimizer: Optimizer | Engine, is_skipped: bool = False) -> None:
        if self._track.has_put_off(optimizer):
            return
        with self._acting():
            if not (holdings := self._holdings_of(optimizer)):
                self._track.tell(Probe.after_other_update)
                return
            for track in self._awaiting() or [self._track]:
                track.steps.end_update(identity_of(optimizer), [holding.name for holding in holdings])
                if not (is_skipped or isinstance(optimizer, Engine)):
                    track.tell(Probe.after_update, optimizer, holdings)
                if track is not self._main and not (self._main.steps.has_steps or self._main.steps.step):
                    self._main.steps.needs_blocks = True  # The training itself has a prefix.
                track.note_update(puts_off=not self._options.find_nan and track is self._track)
                track.steps.write_if_done()
            if (step := self._track.steps.step) is not None and step.phase is Phase.APPLIED:
                self._choose_stance(step.number if self._track.steps.in_block else step.number + 1)

    def after_scaler(self, scaler: Any, optimizer: Optimizer, is_skipped: bool) -> None:
        if is_skipped:
            self.before_update(optimizer)
            self.after_update(optimizer, is_skipped=True)
            return
        with self._acting():
            names = [holding.name for holding in self._holdings_of(optimizer)]
            if names and self._track.steps.step is not None:
                self._scaler = self._track.scene.scaler = self._scaler or scaler
            for track in self._awaiting():
                track.scene.scales.update(dict.fromkeys(names, UNSCALED))

    def _holdings_of(self, optimizer: Any) -> list[Holding]:
        if self._model is None or self._recorder.closed:
            return []
        return self._model.stepped_by(optimizer)

    def _awaiting(self) -> list[Track]:
        """The tracks whose gradients an update concerns."""
        found = [track for track in self._tracks.values() if track.steps.awaits_update]
        return found if found or self._track.steps.step is None else [self._track]  # Another optimizer may follow.

    # What the tracks ask for.

    def open_scene(self, track: Track, step: Step) -> tuple[Scene, list[Probe]]:
        for other in self._tracks.values():
            other_step = other.steps.step
            is_idle = other is not self._main and other is not track and not other.steps.awaits_update
            if is_idle and other_step is not None and other_step.number != step.number:
                other.steps.close()
        self._choose_stance(step.number)
        schedule, options = self._schedule, self._options
        is_recorded = track.steps.is_number_open or schedule.records(step.number)
        model = self._current_model(may_trust=self._is_model_checked and not (is_recorded or options.find_nan))
        self._is_model_checked = False
        scene = Scene(
            step=step,
            prefix=track.prefix + options.prefix,
            is_aside=bool(track.prefix),
            model=model,
            recorder=self._recorder,
            identities=self._identities,
            is_recorded=is_recorded,
            is_compared=schedule.is_usual(step.number),
            age=schedule.age_at(step.number),
            own_prefix=self._own_prefix(model),
            current_pass=functools.partial(self._current_pass, track),
            backward_scale=self._backward_scale,
            has_optimizer=lambda: bool(self.optimizers()),
            scaler=self._scaler,
        )
        self._unannounced = step.number, track.prefix
        probes = [probe for instrument in self._instruments for probe in instrument.probes_for(scene)]
        self._coverage.cover_step(scene, self._instruments)
        return scene, probes

    def before_writing(self, track: Track, writing: Writing) -> None:
        scene = track.scene
        scene.own_prefix = self._own_prefix(scene.model)
        if self._schedule.first_number is None and track.steps.has_steps:
            self._schedule.first_number = writing.number
        scene.is_recorded &= self._schedule.records(writing.number)  # It may have come only with the optimizer.
        if writing.is_first and not scene.step.has_block:
            self._warn_of_unseen_layers(track)

    def close_scene(self, track: Track) -> None:
        if track is self._main:
            self._schedule.note_end(track.scene.step.number)

    def optimizers(self) -> Mapping[Hashable, Collection[str]]:
        return {} if self._model is None else self._optimizers.of(self._model)

    # The model.

    def _current_model(self, may_trust: bool = False) -> Model:
        """A walk over a deep model costs as much as all else in a step. It `may_trust` that one will come in time."""
        sees_all, known = self._is_eager or self._graph is not None, self._model
        if known is None or known.sees_all != sees_all or known.has_new_wrappers or not (may_trust or known.is_current):
            model = Model(self.root, self._wrappers, self._recorder.size, self._options.replicated, sees_all)
            self._coverage.note_model(model)
            self._model, self._place_in_job = model, launcher.place_in_job()
            self._post_sentries(model)
            _signals.listen(self)
            if self._graph is not None:
                sights = [instrument.sight(model) for instrument in self._instruments]
                self._graph.install(model.layers, lambda layer: Sight.union(sight(layer) for sight in sights))
        dynamo.announce()
        assert self._model is not None
        return self._model

    def _post_sentries(self, model: Model) -> None:
        """Hooks on a few parameters, for a backward pass whose forward pass was inside a compiled function."""
        self._sentries.close()
        trained = [one.parameter for one in model.holdings if one.parameter.requires_grad and one.parameter.is_leaf]
        for parameter in spread(trained, _MOST_SENTRIES):
            hook = functools.partial(_on_backward, weakref.ref(self), None)
            self._sentries.callback(parameter.register_post_accumulate_grad_hook(hook).remove)

    def _own_prefix(self, model: Model) -> str:
        recorder = self._recorder
        if recorder.span.said_self:
            return ""
        rank, size = self._place_in_job
        is_unknown = model.sharing.is_unknown or self._options.replicated
        may_be_spread = is_unknown and recorder.size == 1 < size
        return f"rank{rank}/" if model.spread > recorder.size or may_be_spread else ""

    def _choose_stance(self, number: int) -> None:
        """Under compiled="eager", turn torch.compile off ahead of a step with a full record."""
        if self._options.compiled != "eager":
            return
        is_eager = self._schedule.records(number)
        if is_eager != self._is_eager:
            with contextlib.suppress(RuntimeError):  # It cannot be changed from inside compiled code.
                self._stance.close()
                if is_eager:
                    self._stance.enter_context(torch.compiler.set_stance("force_eager"))
                self._is_eager = is_eager

    # The rest.

    def _announce_step(self) -> None:
        """Outside `_acting`, as this is where `stop_on_nan` raises."""
        if self._unannounced is not None:
            (number, prefix), self._unannounced = self._unannounced, None
            self.on_new_step(number, prefix)

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        """A block in which this thread alone changes the watcher, and a failure costs only a warning."""
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            if _signals.process.updates_in_compiled_code:
                self._track.steps.updates_by_hand = True
            if _signals.process.clips_in_compiled_code:
                self._track.steps.clips_unseen = True
            try:
                yield
            except FAILURES as error:
                self.omissions.add(_EVERYTHING, error)
            finally:
                self._is_busy = was_busy
            if not was_busy and (self.omissions.has_news or _compat.gone or self._notices.has_news):
                self._say()

    def _say(self) -> None:
        self.omissions.say(self._main.steps.next_number)
        while _compat.gone:
            cost, error = _compat.gone.popitem()
            if self._recorder.rank == 0:
                self._notices.warn_once(cost, f"torch {torch.__version__} lacks what watch uses ({error}), so {cost}")
        self._notices.show()

    def _warn_of_unseen_layers(self, track: Track) -> None:
        is_due = track.scene.is_recorded and any(probe.needs_all_layers for probe in track.probes)
        if self._recorder.rank == 0 and is_due:
            saw_a_graph = self._graph is not None and self._graph.has_run
            warn_of_unseen_layers(
                track.scene, track.awaited_layers(), track.ran, self._options.compiled, saw_a_graph, self._notices
            )

    def _finish(self, warns: bool) -> None:
        if self._recorder.closed:
            return
        with self._acting():
            for track in self._tracks.values():
                track.tell(Probe.pause, False)
                track.steps.close(is_last=True)
            for instrument in self._instruments:
                instrument.finish()
        if warns and self._recorder.rank == 0 and not any(track.steps.has_steps for track in self._tracks.values()):
            self._notices.warn(
                "watch has seen no training step, and has recorded nothing. A step is a call of the model or of one "
                "of its modules with gradients enabled, and then backward(). To record passes without one, put them "
                "in `with watcher.step(number):`"
            )

    def _before_flush(self, closing: bool) -> None:
        if not self.is_active:
            return
        with self._lock:
            if self._is_busy:  # A signal handler has interrupted us.
                return
            if closing:
                self.remove(warns=sys.exc_info()[1] is None)
            elif self._recorder.flushes_together:
                with self._acting():
                    for track in self._tracks.values():
                        track.tell(Probe.pause, False)
                        track.steps.flush()
        self._notices.hand_over(self._recorder.notices)


class _FlushHook(Plugin[Record]):
    """Tells a runner of each flush. The Summary keeps it, so it holds the runner, and with it the model, weakly."""

    name = "watcher"

    def __init__(self, method: Callable[[bool], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def before_flush(self, closing: bool) -> None:
        if (method := self._method()) is not None:
            method(closing)


def _on_backward(reference: weakref.ref[Runner], reached: Pass | None, _values: Any) -> None:
    if torch.compiler.is_compiling() or (runner := reference()) is None or not runner.is_active:
        return
    if reached is not None:
        reached.is_reached = True
    with runner._acting():
        runner._notice_backward()


def _on_evaluated(reference: weakref.ref[Runner], reached: Pass, _values: Any) -> None:
    if not torch.compiler.is_compiling() and (runner := reference()) is not None:
        runner._notice_evaluated(reached)


def _on_backward_end(reference: weakref.ref[Runner], track: Track) -> None:
    if (runner := reference()) is not None and runner.is_active:
        with runner._acting():
            runner._end_backward(track)


def _is_capturing() -> bool:
    """Whether a CUDA graph is being captured, in which no kernel runs."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


dynamo.never_compile(
    Runner.tell,
    Runner.enter_block,
    Runner.leave_block,
    Runner.tap,
    Runner._before_flush,
    _on_backward,
    _on_evaluated,
    _on_backward_end,
)
