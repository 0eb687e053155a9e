"""Runs a watcher's blocks, and tells its probes what happens in them.

Hooks are on the model only during a block that some probe needs, unless compiled code needs them to last.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from .._base import dynamo
from .._base.notices import Notices
from .._flushing import Plugin
from .._kernels.norms import shared_reads
from .._records import Record
from .._session import Recorder
from . import _compat, _taps
from ._hooks import ModuleHooks, OptimizerHooks, Sight, scalers_reported, with_closure_followed
from ._layer_calls import LayerCalls
from ._model import Engine, Layer, Model, Output, Wrappers, engines_reported, may_run_fused
from ._omissions import Omissions
from ._options import Options
from ._probes import Block, Probe


class StepRunner:
    """Runs the blocks of a watcher whose Summary is no dummy."""

    def __init__(self, root: nn.Module, recorder: Recorder, options: Options, notices: Notices) -> None:
        self._probes: list[Probe] = []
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
        self._calls: dict[nn.Module, LayerCalls] = {}
        self._saw_a_graph = False
        recorder.plugins.add(_FlushHook(self._before_flush))

    def start(self, probes: list[Probe]) -> None:
        self._probes = probes
        if self._options.compiled == "graph":  # At once, as the model may be compiled before the first block.
            from ._graph import GraphHooks

            self._hooks = GraphHooks()
            with self.omissions.guard("all that watch records"):
                self._model_for(is_recorded=True, sees_all=True)

    def use_masks(self, masks: Sequence[torch.Tensor]) -> None:
        if (block := self._block) is not None and block.is_open and block.is_recorded:
            with _compat.unobserved():
                block.masks = [mask != 0 for mask in masks]

    def move_to(self, step: int) -> None:
        if self._block is not None and step != self._block.step:
            self._close_step()

    def begin(self, step: int, prefix: str) -> None:
        self._first_step = step if self._first_step is None else self._first_step
        is_recorded = self._options.records(step, self._first_step)
        self._active = [probe for probe in self._probes if probe.wants(is_recorded)]
        if not self._active:
            return
        self._thread, self._hooked, self._ran = threading.get_ident(), [], set()
        dynamo.announce()
        with self.omissions.guard("all that watch records"):
            is_eager = self._options.compiled == "eager" and is_recorded
            if is_eager and _compat.may_compile():
                self._hooks.enter_context(torch.compiler.set_stance("force_eager"))
            model = self._model_for(is_recorded, is_eager or self._options.compiled == "graph")
            block = self._block = Block(step, prefix, model, is_recorded, self._scaler)
            self._hooks.enter_context(scalers_reported(block))
            self._hooks.enter_context(engines_reported(functools.partial(self._on_engine, block)))
            self._tell(self._active, lambda probe: probe.begin(block))
            for layer in (*model.layers, *model.compiled_from_outside()):
                self._hook(block, layer, is_first=layer is next(iter(model.layers), None))
            if is_recorded:
                _taps.listeners.append(self._tap)
                self._hooks.callback(_taps.listeners.remove, self._tap)

    def end(self, failed: bool) -> None:
        active, self._active = self._active, []
        self._hooks.close()
        self._calls = {}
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
        self._tell(self._probes, lambda probe: probe.remove())
        self._hooks.remove()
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
            self._tell(self._probes, lambda probe: tell(probe, block))

    def _model_for(self, is_recorded: bool, sees_all: bool) -> Model:
        """Walking a large model takes milliseconds, so that is saved while only the vital signs are taken."""
        model = self._model
        is_needed_anew = is_recorded or any(probe.needs_all_layers for probe in self._active)
        if model is None or is_needed_anew or model.sees_all != sees_all or not self._wrappers.walked:
            model = Model(self._root, self._wrappers, self._recorder.size, self._options.replicated, sees_all)
            self._install(model)
        self._model, model.may_search = model, is_recorded
        model.begin_phase()
        return model

    def _install(self, model: Model) -> None:
        sights = functools.cache(lambda: [probe.sight(model) for probe in self._probes])
        self._hooks.install(model.layers, lambda layer: Sight.union(sight(layer) for sight in sights()))

    def _hook(self, block: Block, layer: Layer, is_first: bool) -> None:
        wanted = [(probe, calls) for probe in self._active for calls in probe.calls_for(layer) if any(calls)]
        may_fuse = isinstance(layer.module, nn.TransformerEncoderLayer)
        if not (wanted or is_first or may_fuse or (block.is_recorded and self._options.compiled == "graph")):
            return
        guarded = [(self.omissions.guard(probe.subject), calls) for probe, calls in wanted]
        calls = self._calls[layer.module] = LayerCalls(layer, guarded, self._tell_of_tap, self._hooks)
        self._hooks.attach(
            layer,
            functools.partial(self._enter, calls) if calls.needs_inputs or may_fuse else None,
            functools.partial(self._leave, calls),
            functools.partial(self._inside, calls),
        )
        if layer.output_name is not None and any(probe.needs_all_layers for probe, _ in wanted):
            self._hooked.append(layer)

    def _enter(self, calls: LayerCalls, arguments: Any, options: Any) -> None:
        module = calls.layer.module
        if self._block is not None and may_run_fused(module, (arguments, options)) and self._hooks.take_off(module):
            self._block.model.note_fused(calls.layer)
        else:
            calls.enter(arguments, options)

    def _leave(self, calls: LayerCalls, _arguments: Any, _options: Any, output: Any) -> None:
        self._note_run(calls.layer)
        calls.leave(output)

    def _inside(self, calls: LayerCalls, event: str, suffix: str, tensors: Sequence[torch.Tensor]) -> None:
        self._saw_a_graph = True
        self._note_run(calls.layer)
        calls.inside(event, suffix, tensors)

    def _note_run(self, layer: Layer) -> None:
        if not self._ran:
            self._wrappers.note_running()
        self._ran.add(layer.name)

    def _tap(self, module: nn.Module, suffix: str, tensor: torch.Tensor) -> None:
        if self._block is not None and (layer := self._block.model.layer_of(module)) is not None:
            calls = self._calls.get(module) or LayerCalls(layer, [], self._tell_of_tap, self._hooks)
            self._tell_of_tap(layer, calls.output_of(suffix, tensor))

    def _tell_of_tap(self, layer: Layer, output: Output) -> None:
        if not _compat.is_rehearsing():
            self._tell(self._active, lambda probe: probe.on_tap(layer, output))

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

    def _on_engine(self, block: Block, engine: Engine, is_stepping: bool) -> None:
        """DeepSpeed's engine is scaler and optimizer in one. It steps copies of the weights, so no update is told."""
        if engine.is_enabled() or engine.scale != 1:
            block.scaled(engine, torch.tensor(engine.scale, dtype=torch.float64, device="cpu"))
            block.unscaled()  # Its holdings see to that.
        if is_stepping:
            self._before_optimizer(cast(Optimizer, engine), (), {})

    def _before_flush(self, closing: bool) -> None:
        if self._block is not None:
            self._block.is_last = closing
        if closing or threading.get_ident() == self._thread:  # Another thread may find the probes at work.
            self._tell_all(lambda probe, block: probe.before_flush(block, closing))

    def _warn_of_unseen_layers(self, block: Block) -> None:
        model = block.model
        idle = [layer for layer in self._hooked if layer.is_innermost and layer.name not in self._ran]
        silent = [layer.name for layer in idle if type(layer.module).forward is not nn.Module.forward]  # No container.
        if self._options.compiled == "graph" and silent and not self._saw_a_graph and _compat.has_compiled():
            self._notices.warn_once(
                "graph",
                f'compiled="graph" has seen no compiled code run, and there are no activations within {silent[:6]}. '
                "A CUDA graph that you replay yourself calls no hooks, nor does code that was exported. If those "
                "layers only did not run, nothing is missing",
            )
        elif model.opaque or (silent and not model.sees_all and _compat.has_compiled()):
            doubt = "" if model.opaque else ". If those layers only did not run, nothing is missing"
            self._notices.warn_once(
                "compiled",
                "watch cannot see inside torch.compile, TorchScript or a fused TransformerEncoderLayer: weights and "
                "gradients are recorded, but there are no activations, and find_nan names no layer, within "
                f'{(model.opaque or silent)[:6]}. Pass compiled="graph" to see inside torch.compile, or '
                f'compiled="eager" to run the recorded steps without it{doubt}',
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
    StepRunner.move_to,
    StepRunner.begin,
    StepRunner.end,
    StepRunner._tell_all,
    StepRunner._enter,
    StepRunner._leave,
    StepRunner._tap,
)
