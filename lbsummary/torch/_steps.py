"""Runs a watcher's blocks, and tells its probes what happens in them.

A *block* is one `with watcher.step(step):`, and a step may have several. A *probe* is one of the things that a watcher
does: the full record, the search for the first NaN, or the vital signs. Hooks are on the model only during a block that
some probe needs.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .._base import dynamo
from .._base.notices import Notices
from .._flushing import Plugin
from .._kernels.norms import shared_reads
from .._records import Record
from .._session import Recorder
from . import _compat
from ._hooks import ModuleHooks, OptimizerHooks, scalers_reported, with_closure_followed
from ._model import Layer, Model, Wrappers, may_run_fused
from ._omissions import Omissions
from ._options import Options


@dataclass
class Block:
    """One `with watcher.step(step, prefix=prefix):`."""

    step: int
    prefix: str
    model: Model
    is_recorded: bool  # Whether the step gets a full record.
    scaler: Any  # The GradScaler that was named, or that has scaled a loss in one of the watcher's blocks.
    loss_scale: float | torch.Tensor = 1.0
    is_unscaled: bool = False  # Whether that scale has been taken out of the gradients.
    is_open: bool = True
    is_last: bool = False  # Whether the watcher or the log is being closed.

    def scaled(self, scaler: Any, scale: torch.Tensor | None) -> None:
        self.scaler = self.scaler or scaler
        if scale is not None:
            self.loss_scale = float(scale) if scale.is_cpu else scale

    def unscaled(self) -> None:
        self.is_unscaled = True

    @property
    def is_scaled(self) -> bool:
        """Whether the gradients overflow as a matter of course, in steps that are then skipped."""
        if self.scaler is not None:
            return bool(self.scaler.is_enabled())
        return any(self.model.sharing.claim_on(holding.parameter).is_scaled for holding in self.model.holdings[:1])


class Calls(NamedTuple):
    """What a probe wants done around a layer's forward pass."""

    before: Callable[[Any], None] | None = None  # Gets the arguments and the keyword arguments, as a pair.
    after: Callable[[Any], None] | None = None  # Gets the output, which is None after an exception.


class Probe:
    """One of the things that a watcher does. Override what is needed. A failure in any method costs one warning."""

    subject: str  # What such a warning says is left out.
    needs_all_layers = False  # Whether to warn of layers that hooks do not see.

    def wants(self, is_recorded: bool) -> bool:
        """Whether it needs a block of this step."""
        return True

    def begin(self, block: Block) -> None:
        """Called only if it wants the block, as are the next three."""

    def calls_for(self, layer: Layer) -> Calls:
        return Calls()

    def finish(self, block: Block) -> None:
        """At the end of a block that did not raise."""

    def end(self, block: Block, failed: bool) -> None:
        """At the end of any block."""

    def before_closure(self, block: Block, optimizer: Optimizer) -> None:
        """`block` is the latest one, which may have ended."""

    def before_optimizer(self, block: Block, optimizer: Optimizer) -> None:
        """Once the gradients are there, which with a closure is after each call of it."""

    def after_optimizer(self, block: Block, optimizer: Optimizer) -> None:
        pass

    def before_flush(self, block: Block, closing: bool) -> None:
        pass

    def close_step(self, block: Block) -> None:
        """No further block of this step will come."""

    def remove(self) -> None:
        pass


class StepRunner:
    """Runs the blocks of a watcher whose Summary is no dummy."""

    def __init__(self, root: nn.Module, recorder: Recorder, options: Options, notices: Notices) -> None:
        self.probes: list[Probe] = []
        self.omissions = Omissions(recorder, notices)
        self._root, self._recorder, self._options, self._notices = root, recorder, options, notices
        self._wrappers, self._hooks = Wrappers(), ModuleHooks()
        self._optimizer_hooks = OptimizerHooks(self._before_optimizer, self._after_optimizer)
        self._scaler = options.scaler
        self._thread = threading.get_ident()
        self._first_step: int | None = None
        self._model: Model | None = None
        self._block: Block | None = None  # The latest, until its step is closed.
        # Of the block under way:
        self._active: list[Probe] = []
        self._hooked: list[Layer] = []
        self._ran: set[str] = set()
        recorder.plugins.add(_FlushHook(self._before_flush))

    def move_to(self, step: int) -> None:
        if self._block is not None and step != self._block.step:
            self._close_step()

    def begin(self, step: int, prefix: str) -> None:
        self._first_step = step if self._first_step is None else self._first_step
        is_recorded = self._options.records(step, self._first_step)
        self._active = [probe for probe in self.probes if probe.wants(is_recorded)]
        if not self._active:
            return
        self._thread, self._hooked, self._ran = threading.get_ident(), [], set()
        dynamo.announce()
        with self.omissions.guard("all that watch records"):
            is_eager = self._options.compiled == "eager" and is_recorded
            if is_eager and _compat.may_compile():
                self._hooks.enter_context(torch.compiler.set_stance("force_eager"))
            model = self._model_for(is_recorded, is_eager)
            block = self._block = Block(step, prefix, model, is_recorded, self._scaler)
            self._hooks.enter_context(scalers_reported(block))
            self._tell(self._active, lambda probe: probe.begin(block))
            for layer in (*model.layers, *model.compiled_from_outside()):
                self._hook(layer, is_first=layer is next(iter(model.layers), None))

    def end(self, failed: bool) -> None:
        active, self._active = self._active, []
        self._hooks.close()
        if (block := self._block) is not None and block.is_open:
            self._scaler = block.scaler
            block.model.begin_phase()
            if not failed:
                self._tell(active, lambda probe: probe.finish(block))
                if self._recorder.rank == 0 and any(probe.needs_all_layers for probe in active):
                    self._warn_of_unseen_layers(block)
            block.is_open = False
            self._tell(active, lambda probe: probe.end(block, failed))
        self._say()

    def remove(self) -> None:
        self.end(failed=False)
        if self._block is not None:
            self._block.is_last = True
        self._close_step()
        self._tell(self.probes, lambda probe: probe.remove())
        self._optimizer_hooks.remove()
        self._wrappers.remove()
        self._model = None

    def _close_step(self) -> None:
        self._tell_all(lambda probe, block: probe.close_step(block))
        self._say()
        self._block = None

    def _say(self) -> None:
        self.omissions.say(0 if self._block is None else self._block.step)
        while _compat.gone:
            cost, error = _compat.gone.popitem()
            if self._recorder.rank == 0:
                self._notices.warn_once(cost, f"torch {torch.__version__} lacks what watch uses ({error}), so {cost}")

    def _tell(self, probes: Sequence[Probe], tell: Callable[[Probe], None]) -> None:
        with shared_reads:
            for probe in probes:
                with self.omissions.guard(probe.subject):
                    tell(probe)

    def _tell_all(self, tell: Callable[[Probe, Block], None]) -> None:
        """Of something that may happen after the latest block."""
        if (block := self._block) is not None and not self._recorder.closed:
            block.model.begin_phase()
            self._tell(self.probes, lambda probe: tell(probe, block))

    def _model_for(self, is_recorded: bool, is_eager: bool) -> Model:
        """Walking a large model takes milliseconds, so that is saved while only the vital signs are taken."""
        model = self._model
        is_needed_anew = is_recorded or any(probe.needs_all_layers for probe in self._active)
        if model is None or is_needed_anew or model.runs_eagerly or not self._wrappers.walked:
            model = Model(self._root, self._wrappers, self._recorder.size, self._options.replicated, is_eager)
        self._model, model.may_search = model, is_recorded
        model.begin_phase()
        return model

    def _hook(self, layer: Layer, is_first: bool) -> None:
        wanted = [(probe, calls) for probe in self._active if any(calls := probe.calls_for(layer))]
        if not (wanted or is_first or isinstance(layer.module, nn.TransformerEncoderLayer)):
            return
        before = [(self.omissions.guard(probe.subject), calls.before) for probe, calls in wanted if calls.before]
        after = [(self.omissions.guard(probe.subject), calls.after) for probe, calls in wanted if calls.after]
        self._hooks.attach(
            layer,
            functools.partial(self._enter, layer, before)
            if before or isinstance(layer.module, nn.TransformerEncoderLayer)
            else None,
            functools.partial(self._leave, layer, after) if after or is_first else None,
        )
        if layer.output_name is not None and any(calls.after and probe.needs_all_layers for probe, calls in wanted):
            self._hooked.append(layer)

    def _enter(self, layer: Layer, calls: Sequence[Any], arguments: Any, options: Any) -> None:
        if self._block is not None and may_run_fused(layer.module, (arguments, options)):
            self._hooks.take_off(layer.module)
            self._block.model.note_fused(layer)
            return
        for guard, call in calls:
            with guard:
                call((arguments, options))

    def _leave(self, layer: Layer, calls: Sequence[Any], _arguments: Any, output: Any) -> None:
        if not self._ran:
            self._wrappers.note_running()
        self._ran.add(layer.name)
        for guard, call in calls:
            with guard:
                call(output)

    def _before_optimizer(self, optimizer: Optimizer, arguments: Any, options: Any) -> Any:
        def tell() -> None:
            self._tell_all(lambda probe, block: probe.before_optimizer(block, optimizer))

        if self._block is None and not self._options.updates:  # Else a recorded step may yet begin inside the closure.
            return None
        if followed := with_closure_followed(arguments, options, tell):
            self._tell_all(lambda probe, block: probe.before_closure(block, optimizer))
        else:
            tell()
        return followed

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        self._tell_all(lambda probe, block: probe.after_optimizer(block, optimizer))

    def _before_flush(self, closing: bool) -> None:
        if self._block is not None:
            self._block.is_last = closing
        if closing or threading.get_ident() == self._thread:  # Another thread may find the probes at work.
            self._tell_all(lambda probe, block: probe.before_flush(block, closing))

    def _warn_of_unseen_layers(self, block: Block) -> None:
        model = block.model
        idle = [layer for layer in self._hooked if layer.is_innermost and layer.name not in self._ran]
        silent = [layer.name for layer in idle if type(layer.module).forward is not nn.Module.forward]  # No container.
        if model.opaque or (silent and not model.runs_eagerly and _compat.has_compiled()):
            doubt = "" if model.opaque else ". If those layers only did not run, nothing is missing"
            self._notices.warn_once(
                "compiled",
                "watch cannot see inside torch.compile, TorchScript or a fused TransformerEncoderLayer: weights and "
                "gradients are recorded, but there are no activations, and find_nan names no layer, within "
                f'{(model.opaque or silent)[:6]}. With compiled="eager", the recorded steps are not compiled{doubt}',
            )
        elif self._hooked and not self._ran:
            message = f"watch saw no forward pass at step {block.step}: call the model inside watcher.step()"
            self._notices.warn_once("forward", message)


class _FlushHook(Plugin[Record]):
    """Tells a runner of each flush. The Summary keeps it, so it holds the runner, and with it the model, weakly."""

    name = "watcher"

    def __init__(self, method: Callable[[bool], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def before_flush(self, closing: bool) -> None:
        if (method := self._method()) is not None:
            method(closing)


dynamo.never_compile(
    StepRunner.move_to, StepRunner.begin, StepRunner.end, StepRunner._tell_all, StepRunner._enter, StepRunner._leave
)
