"""Puts hooks on a model for the length of a block, and only of a block that needs them."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import nn

from .._base import dynamo
from .._base.notices import Notices
from .._session import Recorder
from . import _unseen
from ._closures import with_closure_followed
from ._hooks import Hooks
from ._lockstep import Lockstep
from ._model import Layer, Model, may_run_fused
from ._omissions import Omissions
from ._optimizers import OptimizerHooks
from ._options import Options
from ._report import Report
from ._scribe import Scribe
from ._search import Search
from ._snapshot import Snapshot
from ._tensors import is_recomputing, is_rehearsing
from ._wrappers import Wrappers, is_distributed

_MOST_STEPS_WITHOUT_OPTIMIZER = 20  # A gradient scaler skips a few.


class Recording:
    """All that a watcher does, given a Summary that is no dummy."""

    def __init__(self, root: nn.Module, recorder: Recorder, options: Options, notices: Notices) -> None:
        self.report = Report()
        self._root, self._recorder, self._options, self._notices = root, recorder, options, notices
        self._omissions, self._lockstep = Omissions(recorder, notices), Lockstep(recorder)
        self._guard = self._omissions.guard("a part of what watch records")
        self.search = Search(recorder, options, self._omissions) if options.find_nan else None
        self._wrappers, self._hooks = Wrappers(), Hooks()
        self._optimizer_hooks = OptimizerHooks(self._before_optimizer, self._after_optimizer)
        self._step: int | None = None
        self._snapshots: dict[str, Snapshot] = {}  # Those of that step, by prefix.
        self._steps_without_optimizer: int | None = 0  # None once one has stepped.
        # Of the block under way:
        self._model: Model | None = None
        self._snapshot: Snapshot | None = None
        self._hooked: list[Layer] = []
        self._ran: set[str] = set()

    def move_to(self, step: int) -> bool:
        """Whether a block of this step has anything to do."""
        if step != self._step:
            self._close_step()
            self._step = step
            if self.search is not None:
                self.search.verdicts.begin_step(step)
                self._recorder.raise_alarms()
        return step % self._options.every == 0 or self._is_searching

    def begin(self, step: int, prefix: str) -> None:
        options, is_recorded = self._options, step % self._options.every == 0
        is_eager = options.eager and is_recorded
        self._hooked, self._ran = [], set()
        dynamo.announce()
        with self._guard:
            if is_distributed() or (self._is_searching and "torch._dynamo" in sys.modules):
                self._wrappers.search()
            if is_eager and "torch._dynamo" in sys.modules:
                self._hooks.enter_context(torch.compiler.set_stance("force_eager"))
            model = self._model = Model(self._root, self._wrappers, is_eager)
            if self.search is not None and self.search.is_on:
                self.search.begin(model)
            if is_recorded:
                snapshot = self._snapshot_of(step, prefix)
                snapshot.begin(model)
                self._snapshot = snapshot
            self._hook_layers(model)

    def finish(self) -> None:
        """At the end of a block that did not raise."""
        model, snapshot = self._model, self._snapshot
        if model is None or self._step is None:
            return
        with self._guard:
            if snapshot is not None:
                self.report = snapshot.finish()
            if self._recorder.rank == 0 and snapshot is not None:
                _unseen.warn_of_parameters(self._notices, model, snapshot, self._options)
            if self._recorder.rank == 0 and (self._options.activations or self._is_searching):
                _unseen.warn_of_layers(self._notices, model, self._hooked, self._ran, self._step)

    def end(self, failed: bool) -> None:
        snapshot, self._snapshot, self._model = self._snapshot, None, None
        self._hooks.close()
        if snapshot is not None:
            snapshot.end()
        if self.search is not None:
            self.search.end(failed)
        self._omissions.say(self._step or 0)

    def remove(self) -> None:
        self.end(failed=False)
        self._close_step()
        if self._steps_without_optimizer and self._recorder.rank == 0:
            _unseen.warn_of_optimizer(self._notices)
        self._optimizer_hooks.remove()
        self._wrappers.remove()

    @property
    def _is_searching(self) -> bool:
        return self.search is not None and self.search.is_on

    def _snapshot_of(self, step: int, prefix: str) -> Snapshot:
        if prefix not in self._snapshots:
            options = self._options
            scribe = Scribe(self._recorder, self._omissions, prefix + options.prefix, step, options.stats_at(step))
            self._snapshots[prefix] = Snapshot(scribe, options, self._lockstep, is_aside=bool(prefix))
        return self._snapshots[prefix]

    def _close_step(self) -> None:
        snapshots, self._snapshots = list(self._snapshots.values()), {}
        if not snapshots or self._recorder.closed:
            return
        for snapshot in snapshots:
            with self._guard:
                snapshot.close()
        self._omissions.say(self._step or 0)
        if any(snapshot.saw_optimizer for snapshot in snapshots):
            self._steps_without_optimizer = None
        elif self._steps_without_optimizer is not None and (self._options.updates or self._options.optimizer_state):
            self._steps_without_optimizer += any(not snapshot.is_aside for snapshot in snapshots)
            if self._steps_without_optimizer >= _MOST_STEPS_WITHOUT_OPTIMIZER and self._recorder.rank == 0:
                _unseen.warn_of_optimizer(self._notices)

    def _hook_layers(self, model: Model) -> None:
        is_traced = self.search is not None and self.search.tracer is not None
        for layer in (*model.layers, *(model.compiled_from_outside() if is_traced else ())):
            is_recorded = self._snapshot is not None and self._snapshot.outputs.wants(layer)
            is_entered = is_traced or isinstance(layer.module, nn.TransformerEncoderLayer)
            is_left = is_traced or is_recorded or layer is model.layers[0]
            self._hooks.attach(
                layer,
                functools.partial(self._enter, layer) if is_entered else None,
                functools.partial(self._leave, layer, is_recorded) if is_left else None,
            )
            if (is_traced or is_recorded) and layer.output_name is not None:
                self._hooked.append(layer)

    def _enter(self, layer: Layer, arguments: Any, options: Any) -> None:
        if self._model is not None and may_run_fused(layer.module, (arguments, options)):
            self._hooks.take_off(layer.module)
            self._model.opaque.append(layer.name)
        elif self.search is not None and self.search.tracer is not None:
            with self.search.guard:
                self.search.tracer.enter(layer, (arguments, options))

    def _leave(self, layer: Layer, is_recorded: bool, _arguments: Any, output: Any) -> None:
        if not self._ran:
            self._wrappers.note_running()
        self._ran.add(layer.name)
        if self.search is not None and self.search.tracer is not None:
            with self.search.guard:
                self.search.tracer.leave(layer, output)
        if is_recorded and self._snapshot is not None and not (is_recomputing() or is_rehearsing()):
            self._snapshot.outputs.record(layer, output)

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, arguments: Any, options: Any) -> Any:
        # A recorded step may yet begin inside the closure.
        if not (self._snapshots or self._options.updates):
            return None
        tell = functools.partial(self._tell_snapshots, Snapshot.before_optimizer, optimizer)
        if followed := with_closure_followed(arguments, options, tell):
            self._tell_snapshots(Snapshot.before_closure, optimizer)
        else:
            tell()
        return followed

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._tell_snapshots(Snapshot.after_optimizer, optimizer)
        if self.search is not None:
            self.search.after_optimizer(optimizer)

    def _tell_snapshots(self, method: Any, optimizer: torch.optim.Optimizer) -> None:
        for snapshot in () if self._recorder.closed else self._snapshots.values():
            with self._guard:
                method(snapshot, optimizer)


dynamo.never_compile(Recording.move_to, Recording.begin, Recording.finish, Recording.end, Recording._tell_snapshots)
