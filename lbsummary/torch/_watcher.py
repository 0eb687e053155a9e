"""Puts hooks on a model for the length of a step, and only of a step that needs them."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._base.notices import Notices
from .._kernels import then
from .._records import Record
from .._session.arguments import whole_number
from .._summary import Summary, recorder_of
from ..debug import DebugInformation
from ._hooks import Hooks
from ._judge import Judge, NonFinite, Sighting, Stage
from ._model import Layer, Model, is_recomputing, may_run_fused
from ._snapshot import Choices, Snapshot
from ._tracer import Checks, Tracer

_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(
    model: nn.Module,
    summary: Summary,
    *,
    every: int = 100,
    weights: bool = True,
    gradients: bool = True,
    activations: bool = True,
    include: Sequence[str] | None = None,
    find_nan: bool = False,
    replicated: bool | None = None,
) -> Watcher:
    """Log a model's statistics from inside `with watcher.step(step):`. Training stays bit for bit the same.

    On each step divisible by `every`, records `reduce_stats` under `weights/<parameter>`, `gradients/<parameter>` and
    `activations/<leaf module>`, and the scalar `gradients/total_2norm`. Under DDP, FSDP2 and tensor parallelism,
    weights and gradients equal one process's on the whole batch. Call it on every rank. It never flushes.

    Args:
        include: Globs for the names (or tags) to record. The total norm and `find_nan` always cover the whole model.
        find_nan: Check every step; see `Watcher.first_nonfinite`.
        replicated: Whether ranks hold copies of the weights, as when you average gradients yourself. By default they
            do under DDP and wherever a parameter is a DTensor; otherwise each rank's weights are a shard.
    """
    if not isinstance(model, nn.Module) or not isinstance(summary, Summary):
        raise TypeError(
            f"expected a torch.nn.Module and a Summary, got {type(model).__name__} and {type(summary).__name__}"
        )
    globs = [include] if isinstance(include, str) else None if include is None else list(include)
    if not all(isinstance(glob, str) for glob in globs or ()):
        raise TypeError(f"include must be a list of globs, not {include!r}")
    choices = Choices(weights, gradients, activations, globs, replicated)
    return Watcher(model, summary, whole_number(every, "every", 1), choices, find_nan)


class Watcher:
    """Made by `watch` only. Leaving its `with` block, or `remove()`, leaves no hook behind."""

    def __init__(self, model: nn.Module, summary: Summary, every: int, choices: Choices, find_nan: bool) -> None:
        self._root, self._summary, self._every, self._choices = model, summary, every, choices
        self._model = Model(model)
        self._notices = Notices()
        self._active = summary.enabled
        self._hooks = Hooks()
        self._lifelong_hooks = contextlib.ExitStack()
        self._step: int | None = None
        self._previous_step: int | None = None
        self._in_step = False
        self._snapshot: Snapshot | None = None
        self._last_snapshot: Snapshot | None = None
        self._tracer: Tracer | None = None
        self._ran: set[str] = set()
        self._judge: Judge | None = None
        self._searching = False  # Until this rank has seen something that nothing later can come before.
        if find_nan and (recorder := recorder_of(summary)) is not None:
            self._judge, self._searching = Judge(recorder), True
        elif find_nan and summary.rank == 0:
            with self._notices.delivered():
                self._notices.warn("find_nan finds nothing with a dummy summary, whose ranks do not communicate")
        if summary.rank == 0 and any(w._active and w._summary is summary and w._root is not model for w in _watchers):
            with self._notices.delivered():
                self._notices.warn(
                    "another model is watched on this Summary, and their tags will collide: "
                    "put both in one nn.ModuleDict, and watch that"
                )
        self._lifelong_hooks.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
        _watchers.add(self)

    @property
    def first_nonfinite(self) -> NonFinite | None:
        """On rank 0, after a flush: where the job's first NaN or Inf was made. None on other ranks.

        A mask's -inf does not count, nor do gradients that overflow in a step that a gradient scaler skips.
        """
        return None if self._judge is None else self._judge.first

    @contextlib.contextmanager
    def step(self, step: Any) -> Iterator[None]:
        """Put the forward and backward passes inside. Several blocks with one step are its micro-batches."""
        number = whole_number(step, "step")
        if self._in_step:
            raise RuntimeError("watcher.step() blocks cannot be nested")
        if number != self._step:
            self._previous_step, self._step = self._step, number
        recording = number % self._every == 0
        if not (self._active and self._summary.enabled and (recording or self._searching)):
            yield
            return
        with self._notices.delivered():
            model = self._model = Model(self._root)
            try:
                self._begin(model, number, recording)
                yield
                self._finish(model)
            finally:
                self._end()

    def debug_information(self) -> DebugInformation:
        """This rank's outputs and parameters, with their gradients, at the last recorded step; empty before one."""
        return DebugInformation() if self._last_snapshot is None else self._last_snapshot.debug_information()

    def remove(self) -> None:
        """Take all hooks off. What was recorded is still written at the next flush."""
        self._active = self._searching = False
        self._hooks.close()
        self._lifelong_hooks.close()

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _begin(self, model: Model, step: int, recording: bool) -> None:
        self._in_step, self._ran = True, set()
        if recording and (recorder := recorder_of(self._summary)) is not None:
            self._snapshot = Snapshot(model, step, self._choices, recorder, self._notices)
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        if self._searching:
            self._tracer = Tracer()
            self._tracer.checks.add_weights(model.weights(), Stage.BEFORE)
        for layer in model.layers:
            recorded = self._snapshot is not None and self._snapshot.wants(layer)
            if self._tracer is not None or isinstance(layer.module, nn.TransformerEncoderLayer):
                self._hooks.before(layer.module, functools.partial(self._enter, layer))
            if self._tracer is not None or recorded:
                self._hooks.after(layer.module, functools.partial(self._leave, layer, recorded))

    def _enter(self, layer: Layer, arguments: Any, options: Any) -> None:
        if may_run_fused(layer.module, (arguments, options)):
            self._hooks.take_off(layer.module)
            self._model.opaque.append(layer.name)
        elif self._tracer is not None:
            self._tracer.enter(layer, (arguments, options))

    def _leave(self, layer: Layer, recorded: bool, _arguments: Any, output: Any) -> None:
        self._ran.add(layer.name)
        if self._tracer is not None:
            self._tracer.leave(layer, output)
        if recorded and self._snapshot is not None and not is_recomputing():
            self._snapshot.record_output(layer, output)

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, arguments: Any, options: Any) -> Any:
        if torch.compiler.is_compiling() or (snapshot := self._snapshot) is None:
            return None
        closure = options.get("closure") or next(iter(arguments[1:]), None)
        if not callable(closure):
            snapshot.record_parameters(_parameters_of(optimizer))
            return None

        def evaluate() -> Any:
            """The gradients of this step do not exist before the closure has run."""
            loss = closure()
            snapshot.record_parameters(_parameters_of(optimizer))
            return loss

        if "closure" in options:
            return arguments, options | {"closure": evaluate}
        return (arguments[0], evaluate, *arguments[2:]), options

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if (recorder := recorder_of(self._summary)) is not None:
            recorder.commit()
        if torch.compiler.is_compiling() or not self._searching or self._step is None or self._judge is None:
            return
        stepped, checks = _parameters_of(optimizer), Checks()
        weights = [weight for weight in self._model.weights() if id(weight.parameter) in stepped]
        if self._tracer is not None:  # A flush inside the block must not bring the effect without its cause.
            self._tracer.checks.add_gradients(weights)
            self._report(self._tracer.checks)
        checks.add_weights(weights, Stage.UPDATED)
        self._judge.optimizer_has_stepped |= bool(checks.made)
        self._report(checks)

    def _finish(self, model: Model) -> None:
        if not self._active:
            return
        if self._tracer is not None:
            self._tracer.checks.add_gradients(model.weights())
        if self._snapshot is not None:
            self._snapshot.finish()
            self._last_snapshot = self._snapshot
        self._say_what_was_not_seen(model)

    def _end(self) -> None:
        """Also after an exception, which a NaN may well have caused."""
        snapshot, tracer = self._snapshot, self._tracer
        self._snapshot, self._tracer, self._in_step = None, None, False
        self._hooks.close()
        for handles in (part.handles for part in (snapshot, tracer) if part is not None):
            while handles:
                handles.pop().remove()
        if tracer is not None:
            self._report(tracer.checks)

    def _report(self, checks: Checks) -> None:
        judge, step, previous_step = self._judge, self._step, self._previous_step
        recorder = recorder_of(self._summary)
        if judge is None or step is None or recorder is None or recorder.closed:
            return

        def to_record(sighting: Sighting | None) -> Record | None:
            if sighting is None:
                return None
            self._searching &= sighting.stage in (Stage.BACKWARD, Stage.REDUCED)
            return judge.to_record(sighting, step, previous_step)

        recorder.add(judge.key(step), then(checks.seal(), to_record))

    def _say_what_was_not_seen(self, model: Model) -> None:
        snapshot, warn = self._snapshot, self._notices.warn_once
        if self._summary.rank != 0:
            return
        if snapshot is not None:
            names = [layer.output_name or layer.name for layer in model.layers] + [w.name for w in model.weights()]
            tags = [f"{kind}/{name}" for kind in ("weights", "gradients", "activations") for name in names]
            if not self._choices.includes(*names, *tags):
                warn("include", f"include={self._choices.include} matches no name; the model has {names[:6]} ...")
            trainable = any(weight.parameter.requires_grad for weight in model.weights())
            if self._choices.gradients and trainable and not snapshot.has_gradients:
                warn("gradients", f"watch saw no gradients at step {self._step}: call backward() inside watcher.step()")
        if self._tracer is None and not self._choices.activations:
            return
        hooked = [layer for layer in model.layers if self._tracer is not None or (snapshot and snapshot.wants(layer))]
        silent = [layer.name for layer in hooked if layer.is_leaf and layer.name not in self._ran]
        if model.opaque or (silent and _has_compiled()):
            warn(
                "compiled",
                "watch cannot see inside torch.compile, TorchScript or a fused TransformerEncoderLayer: weights and "
                "gradients are recorded, but there are no activations, and find_nan names no layer, within "
                f"{(model.opaque or silent)[:6]}",
            )
        elif hooked and not self._ran:
            warn("forward", f"watch saw no forward pass at step {self._step}: call the model inside watcher.step()")


def _parameters_of(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _has_compiled() -> bool:
    """Whether torch.compile has made a graph in this process, perhaps of a function that calls the model."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and utilities.counters["stats"]["unique_graphs"] > 0
