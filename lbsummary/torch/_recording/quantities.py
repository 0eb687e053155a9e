"""What a quantity of the full record is, and those that go with the parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._backends import torch as tensors
from ..._kernels import Soon, then, together
from ..._records.ratios import Ratio
from ..._records.tensors import LEAVE_OUT, LIST
from ..._stats import Measurement
from .._compat import unobserved
from .._layer_calls import Calls, Sight
from .._model import Holding, Layer, Output, Part, Sharing
from .._model.optimizers import is_inside_another
from .._omissions import FAILURES, LeftOutError
from .._options import Options
from .._steps import Pass, Reading, Writing
from .step_recorder import Blob, Measured, StepRecorder

_TOTAL = "gradients/total_2norm"
_CHANGES_AT_ONCE = 2**24  # Elements. Each change is a tensor of its own until it is measured.


class Quantity:
    """One kind of tensor, during one step under one prefix. It overrides the moments at which it is taken."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        self.folder, self.out = folder, out

    @classmethod
    def sight(cls, folder: str, options: Options, layer: Layer) -> Sight:
        return Sight.NOTHING

    def begin_pass(self, begun: Pass, inputs: Any) -> None:
        pass

    def calls_for(self, layer: Layer) -> Calls:
        return Calls()

    def on_tap(self, layer: Layer, output: Output) -> None:
        pass

    def on_weights(self) -> None:
        pass

    def on_gradients(self, reading: Reading, parts: Mapping[str, Part]) -> None:
        pass

    def before_update(self, holdings: Sequence[Holding]) -> None:
        pass

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        pass

    def end_block(self, has_failed: bool) -> None:
        pass

    def write(self, writing: Writing) -> None:
        pass

    @property
    def _sharing(self) -> Sharing:
        return self.out.scene.model.sharing

    def _includes(self, holding: Holding, *suffixes: str) -> bool:
        if self.out.options.include is None:
            return True
        tag = f"{self.folder}/{holding.name}"
        return self.out.options.includes(holding.name, holding.layer, tag, *(tag + suffix for suffix in suffixes))

    def _blob_of(self, holding: Holding, part: Part) -> Blob:
        return self.out.parameters.setdefault(holding.name, Blob(holding.name, holding.layer, tuple(part.values.shape)))


class _MeasuredOnce(Quantity):
    """A quantity whose tags each get one measurement in a step."""

    if_apart = LEAVE_OUT

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._measured: dict[str, Measured] = {}  # By tag.
        self._written: set[str] = set()

    def write(self, writing: Writing) -> None:
        for tag, measured in self._measured.items():
            if writing.is_first or tag not in self._written:
                self.out.record(self.out.scene.key("stats", tag, writing), measured, if_apart=self.if_apart)
        self._written.update(self._measured)


class Weights(_MeasuredOnce):
    """Each parameter once, as it is before the step's update."""

    if_apart = LIST

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._seen: set[str] = set()

    def on_weights(self) -> None:
        holdings, parts = self.out.scene.model.holdings, dict[Holding, Part]()
        if len(self._seen) == len(holdings):
            return
        for holding in holdings:
            if holding.name not in self._seen and self._includes(holding):
                with self.out.guard(f"{self.folder}/{holding.name}"), unobserved():
                    parts[holding] = holding.weight(self._sharing)
            self._seen.add(holding.name)
        with self.out.measuring_together((part, True) for part in parts.values()):
            for holding, part in parts.items():
                with self.out.guard(tag := f"{self.folder}/{holding.name}"):
                    self._measured[tag] = self.out.measure_parameter(holding.name, part)
                    self._blob_of(holding, part).data = self._measured[tag].measurement


class Gradients(Quantity):
    """Each gradient, and their total norm."""

    def on_gradients(self, reading: Reading, parts: Mapping[str, Part]) -> None:
        holdings = self.out.scene.model.holding_named
        is_shown = {name: self._includes(holdings[name]) for name in parts}
        measured: dict[str, Measured | Exception] = {}
        with self.out.measuring_together((part, is_shown[name]) for name, part in parts.items()):
            for name, part in parts.items():
                try:
                    measured[name] = one = self.out.measure_parameter(name, part, is_shown[name])
                except FAILURES as error:
                    measured[name] = error.with_traceback(None)
                    continue
                if is_shown[name]:
                    self._blob_of(holdings[name], part).diff = one.measurement
        reading.notes[self.folder] = measured

    def write(self, writing: Writing) -> None:
        out, scene, errors = self.out, self.out.scene, dict(writing.errors)
        total = scene.key("2norm", _TOTAL, writing)
        shards: list[Soon[Measurement]] = []
        applied, may_overflow = writing.applied, scene.is_scaled and out.options.overview
        for name, readings in writing.gradients.items():
            is_shown = self._includes(scene.model.holding_named[name])
            if_apart = LIST if name in applied else LEAVE_OUT
            for reading in readings:
                measured = reading.notes[self.folder][name]
                if isinstance(measured, Exception):
                    errors[name] = measured
                    break
                measured = measured._replace(may_overflow=may_overflow)
                is_final = measured.piece is None or (len(readings) == 1 and name in reading.whole)
                moment = 0 if is_final else int(reading.moment)
                if is_shown:
                    out.record(scene.key("stats", f"{self.folder}/{name}", writing), measured, "", moment, if_apart)
                if measured.piece is not None:
                    moments = measured._replace(measurement=_moments_of([measured.measurement]))
                    out.record(total, moments, name, moment, if_apart)
                elif measured.counts:
                    shards.append(measured.measurement)
                if is_final:
                    break
        if shards:
            out.record(total, Measured(_moments_of(shards), may_overflow=may_overflow))
        for name, error in errors.items():
            out.leave_out(_TOTAL, error)
            out.leave_out(f"{self.folder}/{name}", error)
        if errors:
            out.gap(total)


def _moments_of(parts: Sequence[Soon[Measurement]]) -> Soon[Measurement]:
    return then(together(parts), lambda ready: Measurement.merge([Measurement(one.moments) for one in ready]))


class Updates(Quantity):
    """The norm of all that optimizers change in a weight during the step, over that of the weight before."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._before: dict[str, Tensor | None] = {}  # A copy of each weight, until its ratio is written.
        self._stepped: set[str] = set()
        self._put_off: dict[str, Holding] = {}
        self._ratios: dict[str, Soon[Ratio]] = {}  # By tag.

    def before_update(self, holdings: Sequence[Holding]) -> None:
        self._stepped |= _stepped(holdings, self._sharing)
        for holding in holdings:
            is_new = holding.name not in self._before
            if is_new and holding.parameter.requires_grad and self._includes(holding, "/ratio"):
                with self.out.guard(self._tag(holding)), unobserved():
                    self._before[holding.name] = _comparable(holding, self._sharing).clone()

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        self._put_off |= {holding.name: holding for holding in holdings if holding.name in self._stepped}
        if not is_inside_another(optimizer):  # That one may move the weights further.
            self._measure_changes()

    def write(self, writing: Writing) -> None:
        if not writing.is_over:  # Another optimizer may yet change the weights.
            return
        self._measure_changes()
        ratios, self._ratios, self._before = self._ratios, {}, dict.fromkeys(self._before)
        for tag, ratio in ratios.items():
            self.out.scene.add(self.out.scene.key("ratio", tag, writing), ratio)

    def _measure_changes(self) -> None:
        put_off, self._put_off = self._put_off, {}
        pairs, elements = dict[Holding, tuple[Part, Part]](), 0  # The change, and the weight before it.
        for name, holding in put_off.items():
            if (before := self._before.get(name)) is not None:
                with self.out.guard(self._tag(holding)), unobserved():
                    part, after = holding.weight(self._sharing), _comparable(holding, self._sharing)
                    if part.counts and part.values.numel():
                        change = after.to(torch.promote_types(after.dtype, torch.float32)) - before
                        pairs[holding] = part._replace(values=change), part._replace(values=before)
                        elements += change.numel()
            if elements >= _CHANGES_AT_ONCE:
                self._measure_all(pairs)
                pairs, elements = {}, 0
        self._measure_all(pairs)

    def _tag(self, holding: Holding) -> str:
        return f"{self.folder}/{holding.name}/ratio"

    def _measure_all(self, pairs: dict[Holding, tuple[Part, Part]]) -> None:
        with self.out.measuring_together((part, False) for pair in pairs.values() for part in pair):
            for holding, (change, before) in pairs.items():
                with self.out.guard(self._tag(holding)):
                    self._ratios[self._tag(holding)] = self._ratio_of(holding, change, before)

    def _ratio_of(self, holding: Holding, change: Part, before: Part) -> Soon[Ratio]:
        out, scene = self.out, self.out.scene
        now, tolerance, rank = scene.step.wall_time, before.tolerance, scene.recorder.rank

        def to_record(ready: Sequence[Any]) -> Ratio:
            of_change, of_weight, piece = ready
            norms = of_change.moments.norm(), of_weight.moments.norm()
            return Ratio(now, {piece: norms}, tolerance, False, () if math.isfinite(sum(norms)) else (rank,))

        return then(
            together([out.measure(change), out.measure(before), scene.piece_of(holding.name, before)]), to_record
        )


class OptimizerState(_MeasuredOnce):
    """What an optimizer remembers of each parameter, after its first update in the step."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._stepped: set[str] = set()
        self._seen: set[str] = set()

    def before_update(self, holdings: Sequence[Holding]) -> None:
        self._stepped |= _stepped(holdings, self._sharing) - self._seen

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        for holding in holdings:
            if holding.name in self._stepped and (states := optimizer.state.get(holding.parameter)):
                self._stepped.remove(holding.name)
                self._seen.add(holding.name)
                self._measure(holding, states)

    def _measure(self, holding: Holding, states: dict[object, object]) -> None:
        for name, state in states.items():
            if not isinstance(state, Tensor) or name == "step" or (not state.dim() and holding.parameter.dim()):
                continue  # Counters, and the like.
            if self._includes(holding, f"/{name}"):
                with self.out.guard(tag := f"{self.folder}/{holding.name}/{name}"), unobserved():
                    if any(isinstance(other, Tensor) and other.dtype == torch.uint8 for other in states.values()):
                        raise LeftOutError("an 8-bit optimizer's state is stored in another form than its values")
                    self._measured[tag] = self.out.measure_parameter(
                        holding.name, holding.part_of(state, self._sharing)
                    )


def _stepped(holdings: Sequence[Holding], sharing: Sharing) -> set[str]:
    """The names of those that an optimizer is about to change. Afterwards it may have cleared their gradients.

    Where each rank has its own expert, an idle one is still a part of the whole.
    """
    may_idle = sharing.ranks > 1 and not sharing.is_unknown
    return {
        holding.name
        for holding in holdings
        if holding.parameter.grad is not None or (may_idle and not sharing.claim_on(holding.parameter).is_copy)
    }


def _comparable(holding: Holding, sharing: Sharing) -> Tensor:
    """A weight's values, or both parts of a complex one, whose change is not that of its magnitudes."""
    values, stored = holding.weight(sharing).values, holding.stored_weight()
    if stored is None or not stored.is_complex():
        return values
    return torch.view_as_real(tensors.local_tensor(stored).resolve_conj())
