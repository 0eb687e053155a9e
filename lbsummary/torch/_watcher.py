"""The public face of watching."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from torch import nn

from .._base import dynamo
from .._base.notices import Notices
from .._overview import Anomaly, Overview
from .._session import Recorder
from .._session.arguments import whole_number
from .._session.calls import number_of
from .._summary import DummySummary, Summary, recorder_of
from ..debug import DebugInformation
from ._checks import Checks
from ._compat import unobserved
from ._nan import NonFinite, Search
from ._options import Options, prefix_of
from ._probes import Instrument
from ._recording import Recording, checked_masks
from ._runner import Runner
from ._vitals import SUBJECT, VitalSigns

_IDLE: dict[str, Any] = {"find_nan": False, "stop_on_nan": False, "scaler": None, "stats": None}
_runners: weakref.WeakKeyDictionary[Summary, weakref.WeakSet[Runner]] = weakref.WeakKeyDictionary()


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
    ignore: Sequence[str] | None = None,
) -> Watcher:
    """Log a model's statistics as it trains, with no change to the loop. Training stays bit for bit the same.

    A step is the passes that lead to an update, and the updates that follow them. Steps are counted from the Summary's
    `resume_step`, or else from the optimizer's own count, unless `Watcher.step` gives their numbers. Weights are those
    that the step starts from, and gradients those that the optimizer gets, before clipping and without a loss scale.

    A full record is `reduce_stats` under `weights/<parameter>`, `gradients/<parameter>` and
    `activations/<module>`, and the scalar `gradients/total_2norm`. Each equals one process's on the whole batch, or is
    left out with a warning that says why. Call it on every rank, with the model or its wrapper. It never flushes.

    Args:
        every: Make a full record at each step that is divisible by this. By default one is made at the first step,
            then 1, 2, 4, ... 64 steps later, and at each step that is divisible by 100.
        include: Globs for the names (or tags) to record. They also select the outputs of modules that have children.
            The total norm and `find_nan` always cover the whole model.
        find_nan: Check every step; see `Watcher.first_nonfinite`.
        replicated: Whether ranks hold copies of the plain parameters. By default each parameter's wrapper tells, and
            in a model without any, those that are equal on the ranks when training begins are copies.
        prefix: Goes before every tag.
        stats: As in `Summary.reduce_stats`.
        histogram_every: Only recorded steps that are divisible by this get histograms.
        updates: Record `updates/<parameter>/ratio`: the norm of the optimizer's change, over that of the weight.
        optimizer_state: Record statistics under `optimizer/<parameter>/<state>`.
        overview: Check the run and its loop, and put a verdict and heat maps at the top of TensorBoard.
        stop_on_nan: Implies `find_nan`. Once the finding is written, a flush or the next step raises NonFiniteError.
        scaler: A loss scaler of your own, whose skipped steps are no finding. A GradScaler is found by itself.
        compiled: "graph" sees inside torch.compile, by calls that are compiled into all steps. "eager" runs the
            recorded steps without torch.compile. Either may round differently from an unwatched model.
        spikes: Check the vital signs of every step, and write `vitals/loss` and `vitals/gradient_2norm`. A spike or a
            NaN is then listed with its step, layer and rank. It needs `overview`.
        activation_gradients: Record the gradient of each output, under `activation_gradients/<module>`.
        attention: Record `attention/<module>/max_logit` and `/entropy`, from `scaled_dot_product_attention`.
        ignore: Globs for the kinds or names of anomalies that are expected in this model, and are not listed.
    """
    if not isinstance(model, nn.Module) or not isinstance(summary, Summary):
        raise TypeError(
            f"expected a torch.nn.Module and a Summary, got {type(model).__name__} and {type(summary).__name__}"
        )
    options = Options(**{name: value for name, value in locals().items() if name not in ("model", "summary")})
    return Watcher(model, summary, options)


class Watcher:
    """Watches one model. Only `watch` makes one. Leaving its `with` block, or `remove()`, leaves nothing behind."""

    def __init__(self, model: nn.Module, summary: Summary, options: Options) -> None:
        self._summary, self._options = summary, options
        self._notices = Notices(postponed=True)
        self._is_removed = self._in_block = False
        self._runner: Runner | None = None
        self._recording: Recording | None = None
        self._search: Search | None = None
        self._overview: Overview | None = None
        with self._notices.delivered():
            if (recorder := recorder_of(summary)) is not None:
                self._start(model, recorder)
            elif summary.rank == 0 and options.find_nan:
                self._notices.warn("find_nan finds nothing with a dummy summary, whose ranks do not communicate")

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

    @dynamo.untraced
    def step(self, step: Any, mask: Any = None, *, prefix: str = "") -> contextlib.AbstractContextManager[None]:
        """Give the number of the step that follows. Giving it again continues that step, as with micro-batches.

        As a `with` block, it also says which passes count. A block with only evaluations records those.
        `prefix` goes before every tag of the step. An activation whose leading axes are those of `mask`, or are the
        mask's flattened, counts only where it is true. An encoder-decoder model takes a pair of masks.
        """
        number, prefix, masks = whole_number(step, "step"), prefix_of(prefix), checked_masks(mask)
        if self._in_block:
            raise RuntimeError("watcher.step() cannot be called inside its own block")
        with self._notices.delivered():
            if (runner := self._active_runner()) is not None:
                runner.tell(number, prefix, masks)
            elif self._runner is not None and self._summary.enabled and not self._is_removed:
                self._notices.warn_once("closed", f"step {number} and later ones are left out: the Summary is closed")
        return self._block()

    @dynamo.untraced
    def loss(self, loss: Any) -> None:
        """Tell this rank's loss, anywhere in the step, as one number that is not scaled. It never waits for a device.

        Several calls in one step are averaged. `vitals/loss` is the mean over the ranks.
        """
        self._weighted_loss(loss, 1.0)

    def debug_information(self) -> DebugInformation:
        """This rank's outputs and parameters, with their gradients, at the last recorded step; empty before one."""
        return DebugInformation() if self._recording is None else self._recording.debug_information()

    def remove(self) -> None:
        """Stop watching. What was recorded is still written."""
        self._remove(None)

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._remove(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds its watcher can be copied and saved. The copy watches nothing."""
        return Watcher, (nn.Module(), DummySummary(comm="self"), dataclasses.replace(self._options, **_IDLE))

    def _start(self, model: nn.Module, recorder: Recorder) -> None:
        options = self._options
        for other in [other for other in _runners.get(self._summary, ()) if other.is_active]:
            if other.prefix == options.prefix and other.root is model:
                other.leave_to_blocks()
            elif other.prefix == options.prefix and recorder.rank == 0:
                self._notices.warn_once(
                    "collision",
                    "another model is watched on this Summary, and their tags will collide: "
                    "give each a prefix=, or put both in one nn.ModuleDict and watch that",
                )
        self._prefix = recorder.prefix + options.prefix
        if recorder.rank == 0:
            self._overview = recorder.overview
            recorder.keep_notes()
            self._overview.claim(self._prefix, options.overview)
            self._overview.ignore(self._prefix, options.ignore)
        self._notices.kept = recorder.notices.kept
        runner = self._runner = Runner(model, recorder, options, self._notices)
        _runners.setdefault(self._summary, weakref.WeakSet()).add(runner)
        instruments: list[Instrument] = []
        if options.find_nan:
            instruments.append(search := Search(recorder, options, runner.omissions))
            self._search, runner.on_new_step = search, search.verdicts.begin_step
        instruments.append(recording := Recording(recorder, options, runner.omissions, self._notices))
        self._recording, recording.overview = recording, self._overview
        if options.spikes and options.overview:
            instruments.append(VitalSigns(runner.omissions.guard(SUBJECT)))
        if options.overview:
            instruments.append(Checks(options, runner.omissions))
        runner.start(instruments)

    def _active_runner(self) -> Runner | None:
        runner = self._runner
        return runner if runner is not None and runner.is_active and self._summary.enabled else None

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        if (runner := self._active_runner()) is None:
            yield
            return
        with self._notices.delivered():
            self._in_block = has_failed = True
            try:
                runner.enter_block()
                yield
                has_failed = False
            finally:
                self._in_block = False
                runner.leave_block(has_failed)

    @dynamo.untraced
    def _weighted_loss(self, loss: Any, weight: Any) -> None:
        """`weight` is this rank's share in `vitals/loss`."""
        if (runner := self._active_runner()) is not None and self._options.spikes and self._options.overview:
            with unobserved():
                number = number_of(loss, "loss: ")
                runner.add_loss(number, number_of(weight), bool(getattr(loss, "requires_grad", False)))

    def _remove(self, error: BaseException | None) -> None:
        self._is_removed = True
        if self._runner is not None:
            with self._notices.delivered(may_raise=error is None):
                self._runner.remove(warns=error is None)
