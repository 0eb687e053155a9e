"""The public face of watching."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from torch import nn

from .._base import dynamo
from .._base.notices import Notices
from .._overview import Anomaly, Overview
from .._session.arguments import whole_number
from .._session.calls import number_of
from .._summary import Summary, recorder_of
from ..debug import DebugInformation
from ._compat import unobserved
from ._nan import NonFinite, Search
from ._options import Options, prefix_of
from ._recording import Recording, checked_masks
from ._steps import StepRunner
from ._vitals import VitalSigns

_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def watch(
    model: nn.Module,
    summary: Summary,
    *,
    every: int | None = None,
    weights: bool = True,
    gradients: bool = True,
    activations: bool = True,
    include: Sequence[str] | None = None,
    find_nan: bool = False,
    replicated: bool | None = None,
    prefix: str = "",
    stats: Iterable[str] | None = None,
    histogram_every: int | None = None,
    updates: bool = False,
    optimizer_state: bool = False,
    overview: bool = True,
    stop_on_nan: bool = False,
    scaler: Any = None,
    compiled: Literal["skip", "eager", "graph"] = "skip",
    spikes: bool = True,
    activation_gradients: bool = False,
    attention: bool = False,
) -> Watcher:
    """Log a model's statistics from inside `with watcher.step(step):`. Training stays bit for bit the same.

    A full record is `reduce_stats` under `weights/<parameter>`, `gradients/<parameter>` and
    `activations/<module>`, and the scalar `gradients/total_2norm`. Each equals one process's on the whole batch, or is
    left out with a warning that says why. Call it on every rank, with the model or its wrapper. It never flushes.

    Args:
        every: Make a full record at each step that is divisible by this. By default one is made at the first step,
            then 1, 2, 4, ... 64 steps later, and at each step that is divisible by 100.
        include: Globs for the names (or tags) to record. They also select the outputs of modules that have children.
            The total norm and `find_nan` always cover the whole model.
        find_nan: Check every step; see `Watcher.first_nonfinite`.
        replicated: Whether ranks hold copies of the plain parameters, as when you average gradients yourself. By
            default each parameter's wrapper tells, and in a model without any, each rank's weights are a shard.
        prefix: Goes before every tag.
        stats: As in `Summary.reduce_stats`.
        histogram_every: Only recorded steps that are divisible by this get histograms.
        updates: Record `updates/<parameter>/ratio`: the norm of the optimizer's change, over that of the weight.
        optimizer_state: Record statistics under `optimizer/<parameter>/<state>`.
        overview: Put heat maps by layer and step, and a list of anomalies, at the top of TensorBoard.
        stop_on_nan: Implies `find_nan`. Once the finding is written, a flush or `step()` raises NonFiniteError.
        scaler: The GradScaler, whose skipped steps are no finding. By default, the one that is used in a block.
        compiled: "graph" sees inside torch.compile, by calls that are compiled into all steps. "eager" runs the
            recorded steps without torch.compile. Either may round differently from an unwatched model.
        spikes: Check the vital signs of every step, and write `vitals/loss` and `vitals/gradient_2norm`. A spike or a
            NaN is then listed with its step, layer and rank. It needs `overview`.
        activation_gradients: Record the gradient of each output, under `activation_gradients/<module>`.
        attention: Record `attention/<module>/max_logit` and `/entropy`, from `scaled_dot_product_attention`.
    """
    if not isinstance(model, nn.Module) or not isinstance(summary, Summary):
        raise TypeError(
            f"expected a torch.nn.Module and a Summary, got {type(model).__name__} and {type(summary).__name__}"
        )
    options = Options(**{name: value for name, value in locals().items() if name not in ("model", "summary")})
    return Watcher(model, summary, options)


class Watcher:
    """Watches one model. Only `watch` makes one. Leaving its `with` block, or `remove()`, leaves no hook behind."""

    def __init__(self, model: nn.Module, summary: Summary, options: Options) -> None:
        self._root, self._summary, self._options = model, summary, options
        self._notices = Notices(postponed=True)
        self._active, self._in_step = summary.enabled, False
        with self._notices.delivered():
            if summary.rank == 0 and options.find_nan and not summary.enabled:
                self._notices.warn("find_nan finds nothing with a dummy summary, whose ranks do not communicate")
            if summary.rank == 0 and any(map(self._collides_with, _watchers)):
                self._notices.warn(
                    "another model is watched on this Summary, and their tags will collide: "
                    "give each a prefix=, or put both in one nn.ModuleDict and watch that"
                )
        self._runner: StepRunner | None = None
        self._recording: Recording | None = None
        self._search: Search | None = None
        self._vitals: VitalSigns | None = None
        self._overview: Overview | None = None
        if (recorder := recorder_of(summary)) is not None:
            self._prefix = recorder.prefix + options.prefix
            if recorder.rank == 0:
                self._overview = Overview.of(recorder.plugins, recorder.notices, recorder.size)
                self._overview.claim(self._prefix, options.overview)
            runner = self._runner = StepRunner(model, recorder, options, self._notices)
            self._search = Search(recorder, options, runner.omissions) if options.find_nan else None
            self._recording = Recording(recorder, options, runner.omissions, self._notices)
            self._recording.overview = self._overview
            if options.spikes and options.overview:
                self._vitals = VitalSigns(recorder, options, runner.omissions.guard(VitalSigns.subject))
            runner.start([probe for probe in (self._search, self._recording, self._vitals) if probe is not None])
        _watchers.add(self)
        dynamo.announce()

    @property
    def first_nonfinite(self) -> NonFinite | None:
        """On rank 0, after a flush: where the first NaN or Inf of its trainer was made. None on other ranks.

        A mask's -inf does not count, nor does an input's NaN that the model masks out, nor do gradients that overflow
        in a step that a gradient scaler skips.
        """
        return None if self._search is None else self._search.verdicts.first

    @property
    def anomalies(self) -> list[Anomaly]:
        """On rank 0, what the overview has found in the points written so far, the earliest first. Else empty."""
        return [] if self._overview is None else self._overview.anomalies(self._prefix)

    @contextlib.contextmanager
    def step(self, step: Any, mask: Any = None, *, prefix: str = "") -> Iterator[None]:
        """Put the forward and backward passes inside. Several blocks with one step are its micro-batches.

        `prefix` goes before every tag of this block. Such a block needs no backward pass, as in an evaluation.
        An activation whose leading axes are those of `mask`, or are the mask's flattened, counts only where it is true.
        Of a tuple of masks, such as a source's and a target's, each activation takes the only one that fits.
        """
        number, prefix = whole_number(step, "step"), prefix_of(prefix)
        masks = checked_masks(mask)
        if self._in_step:
            raise RuntimeError("watcher.step() blocks cannot be nested")
        runner = self._runner
        if runner is None or not (self._active and self._summary.enabled):
            yield
            return
        with self._notices.delivered():
            runner.move_to(number)
            if self._search is not None:
                self._search.verdicts.begin_block(number, prefix)
            self._in_step = failed = True
            try:
                runner.begin(number, prefix)
                runner.use_masks(masks)
                yield
                failed = False
            finally:
                self._in_step = False
                runner.end(failed)

    @dynamo.untraced
    def loss(self, loss: Any) -> None:
        """Inside a block, tell this rank's loss, as one number that is not scaled. It never waits for a device.

        Several calls in one step are averaged. `vitals/loss` is the mean over the ranks.
        """
        if self._vitals is None or not (self._active and self._summary.enabled):
            return
        if not self._in_step:
            raise RuntimeError("call watcher.loss() inside a watcher.step() block")
        with unobserved():
            self._vitals.add_loss(number_of(loss, "loss: "))

    def debug_information(self) -> DebugInformation:
        """This rank's outputs and parameters, with their gradients, at the last recorded step; empty before one."""
        return DebugInformation() if self._recording is None else self._recording.debug_information()

    def remove(self) -> None:
        """Take all hooks off. What was recorded is still written at the next flush."""
        self._remove(may_raise=True)

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, _type: object, error: object, _traceback: object) -> None:
        self._remove(may_raise=error is None)

    @dynamo.untraced
    def _use_mask(self, *masks: Any) -> None:
        """For the rest of the block. An activation that several of the masks fit takes none."""
        if self._runner is not None:
            self._runner.use_masks([checked for mask in masks for checked in checked_masks(mask)])

    def _remove(self, may_raise: bool) -> None:
        was_active, self._active = self._active, False
        if was_active and self._runner is not None:
            with self._notices.delivered(may_raise):
                self._runner.remove()

    def _collides_with(self, other: Watcher) -> bool:
        is_same_log = other._summary is self._summary and other._options.prefix == self._options.prefix
        return other._active and is_same_log and other._root is not self._root
