"""What a quantity of the full record is, and those that go with the parameters."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._backends import torch as tensors
from ..._kernels import Soon, then, together
from ..._records.ratios import Ratio
from ..._stats import Measurement
from .._compat import unobserved
from .._hooks import Sight, is_inside_another_optimizer
from .._layer_calls import Calls
from .._model import Holding, Layer, NotYetReducedError, Output, Part, Sharing
from .._omissions import FAILURES, LeftOutError
from .._options import Options
from .._probes import Block
from .step_recorder import Blob, StepRecorder, tolerance_for

_TOTAL = "gradients/total_2norm"
_CHANGES_AT_ONCE = 2**24  # Elements. Each change is a tensor of its own until it is measured.


class Quantity:
    """One kind of tensor, during one step under one prefix. It overrides the moments at which it is taken."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        self.folder, self.out = folder, out

    @classmethod
    def sight(cls, folder: str, options: Options, layer: Layer) -> Sight:
        return Sight.NOTHING

    def begin_block(self, block: Block) -> None:
        pass

    def calls_for(self, layer: Layer) -> Calls:
        return Calls()

    def on_tap(self, layer: Layer, output: Output) -> None:
        pass

    def on_weights(self, holdings: Sequence[Holding], sharing: Sharing) -> None:
        """Inside a block, before an optimizer has changed these, or at its end."""

    def on_gradients(self, holdings: Sequence[Holding], sharing: Sharing) -> None:
        """The same, if they have gradients of this step."""

    def before_update(self, holdings: Sequence[Holding], sharing: Sharing, has_gradients: bool) -> None:
        """Before an optimizer changes these, inside a block or after it. Its closure may yet make the gradients."""

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding], sharing: Sharing) -> None:
        pass

    def end_block(self) -> None:
        pass

    def settle(self, closing: bool) -> None:
        """Record what has been put off: before a flush, and when the step is `closing`."""

    def _includes(self, holding: Holding, *suffixes: str) -> bool:
        tag = f"{self.folder}/{holding.name}"
        return self.out.options.includes(holding.name, holding.layer, tag, *(tag + suffix for suffix in suffixes))

    def _stats(self, holding: Holding, part: Part, draft: bool = False) -> tuple[Blob, Soon[Measurement]]:
        measured = self.out.stats(f"{self.folder}/{holding.name}", part, draft)
        if part.is_presumed:
            self.out.presumed_shards.setdefault(self.folder, {})[holding.name] = measured
        blob = Blob(holding.name, holding.layer, tuple(part.values.shape))
        return self.out.parameters.setdefault(holding.name, blob), measured


class Weights(Quantity):
    """Each parameter once, as it is before the step's update."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._seen: set[str] = set()

    def on_weights(self, holdings: Sequence[Holding], sharing: Sharing) -> None:
        parts: dict[Holding, Part] = {}
        for holding in holdings:
            if holding.name not in self._seen and self._includes(holding):
                self._seen.add(holding.name)
                with self.out.guard(f"{self.folder}/{holding.name}"), unobserved():
                    parts[holding] = holding.weight(sharing)
        with self.out.measuring_together((part, True) for part in parts.values()):
            for holding, part in parts.items():
                with self.out.guard(f"{self.folder}/{holding.name}"):
                    blob, measured = self._stats(holding, part)
                    blob.data = measured


class Gradients(Quantity):
    """Each gradient, and their total norm. A later block's gradient replaces it, until an optimizer has applied it."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._applied: set[str] = set()
        self._terms: dict[str, tuple[str | None, float, Soon[Measurement]]] = {}  # Piece, tolerance and measurement.
        self._missing: dict[str, Exception] = {}
        self._total_is_due = False

    def on_gradients(self, holdings: Sequence[Holding], sharing: Sharing) -> None:
        parts: dict[Holding, tuple[Part, bool]] = {}  # Each with whether it is shown.
        for holding in [holding for holding in holdings if holding.name not in self._applied]:
            try:
                with unobserved():
                    if (part := holding.gradient(sharing)) is not None:
                        parts[holding] = part, self._includes(holding)
            except FAILURES as error:
                self._note_missing(holding.name, error)
        with self.out.measuring_together(parts.values()):
            for holding, (part, is_shown) in parts.items():
                try:
                    self._record(holding, part, is_shown)
                except FAILURES as error:
                    self._note_missing(holding.name, error)

    def before_update(self, holdings: Sequence[Holding], sharing: Sharing, has_gradients: bool) -> None:
        if has_gradients:
            names = [one.name for one in holdings if one.name in self._terms and one.gradient_token is not None]
            self._applied.update(names)
            self.out.commit([f"{self.folder}/{name}" for name in names])

    def end_block(self) -> None:
        if not self._total_is_due:
            return
        self._total_is_due, out = False, self.out
        out.gap("2norm", _TOTAL, is_open=bool(self._missing))
        if shards := [measured for piece, _, measured in self._terms.values() if piece is None]:
            out.record(out.key("2norm", _TOTAL), then(together(shards), _merged_moments), 0.0, _TOTAL)
        for name, (piece, tolerance, measured) in self._terms.items():
            if piece is not None:
                moments = then(together([measured]), _merged_moments)
                out.record(out.key("2norm", _TOTAL, f"{name}@{piece}"), moments, tolerance, _TOTAL)

    def settle(self, closing: bool) -> None:
        for name in self._missing if closing else ():
            self._say_missing(name)

    def _record(self, holding: Holding, part: Part, is_shown: bool) -> None:
        if is_shown:
            blob, measured = self._stats(holding, part, draft=True)
            blob.diff = measured
        else:
            measured = self.out.measure(part)
            if part.is_presumed:
                self.out.presumed_shards.setdefault(self.folder, {})[holding.name] = measured
        self._missing.pop(holding.name, None)
        self._terms[holding.name] = part.piece, tolerance_for(part), measured if part.counts else Measurement()
        self._total_is_due = True

    def _note_missing(self, name: str, error: Exception) -> None:
        self._missing[name], self._total_is_due = error.with_traceback(None), True
        if not isinstance(error, NotYetReducedError):
            self._say_missing(name)

    def _say_missing(self, name: str) -> None:
        self.out.leave_out(_TOTAL, self._missing[name])
        self.out.leave_out(f"{self.folder}/{name}", self._missing[name])


def _merged_moments(ready: Sequence[Measurement]) -> Measurement:
    return Measurement.merge([Measurement(one.moments) for one in ready])


class Updates(Quantity):
    """The norm of all that optimizers change in a weight during the step, over that of the weight before."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._before: dict[str, Tensor | None] = {}  # A copy of each weight, until its ratio is final.
        self._stepped: set[str] = set()
        self._put_off: dict[str, tuple[Holding, Sharing]] = {}

    def before_update(self, holdings: Sequence[Holding], sharing: Sharing, has_gradients: bool) -> None:
        self._stepped |= _stepped(holdings, sharing)
        for holding in holdings:
            if (
                holding.name not in self._before
                and holding.parameter.requires_grad
                and self._includes(holding, "/ratio")
            ):
                with self.out.guard(self._tag(holding)), unobserved():
                    self._before[holding.name] = _comparable(holding, sharing).clone()

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding], sharing: Sharing) -> None:
        self._put_off |= {holding.name: (holding, sharing) for holding in holdings if holding.name in self._stepped}
        if not is_inside_another_optimizer(optimizer):  # That one may move the weights further.
            self.end_block()

    def end_block(self) -> None:
        put_off, self._put_off = self._put_off, {}
        pairs, elements = dict[Holding, tuple[Part, Part]](), 0  # The change, and the weight before it.
        for name, (holding, sharing) in put_off.items():
            if (before := self._before.get(name)) is not None:
                with self.out.guard(self._tag(holding)), unobserved():
                    part, after = holding.weight(sharing), _comparable(holding, sharing)
                    if part.counts and part.values.numel():
                        change = after.to(torch.promote_types(after.dtype, torch.float32)) - before
                        pairs[holding] = part._replace(values=change), part._replace(values=before)
                        elements += change.numel()
            if elements >= _CHANGES_AT_ONCE:
                self._record_all(pairs)
                pairs, elements = {}, 0
        self._record_all(pairs)

    def settle(self, closing: bool) -> None:
        self.end_block()
        self._before = dict.fromkeys(self._before)

    def _tag(self, holding: Holding) -> str:
        return f"{self.folder}/{holding.name}/ratio"

    def _record_all(self, pairs: dict[Holding, tuple[Part, Part]]) -> None:
        with self.out.measuring_together((part, False) for pair in pairs.values() for part in pair):
            for holding, (change, before) in pairs.items():
                with self.out.guard(self._tag(holding)):
                    self._record(holding, change, before)

    def _record(self, holding: Holding, change: Part, before: Part) -> None:
        now, out = time.time(), self.out
        measured = [out.measure(change), out.measure(before)]
        piece, tolerance, rank = before.piece, tolerance_for(before), out.recorder.rank

        def to_record(ready: Sequence[Measurement]) -> Ratio:
            norms = ready[0].moments.norm(), ready[1].moments.norm()
            return Ratio(now, {piece: norms}, tolerance, False, () if math.isfinite(sum(norms)) else (rank,))

        out.draft(out.key("ratio", tag := self._tag(holding)), then(together(measured), to_record), tag)


class OptimizerState(Quantity):
    """What an optimizer remembers of each parameter, after its first update in the step."""

    def __init__(self, folder: str, out: StepRecorder) -> None:
        super().__init__(folder, out)
        self._stepped: set[str] = set()
        self._seen: set[str] = set()

    def before_update(self, holdings: Sequence[Holding], sharing: Sharing, has_gradients: bool) -> None:
        self._stepped |= _stepped(holdings, sharing) - self._seen

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding], sharing: Sharing) -> None:
        for holding in holdings:
            if holding.name in self._stepped and (states := optimizer.state.get(holding.parameter)):
                self._stepped.remove(holding.name)
                self._seen.add(holding.name)
                self._record(holding, sharing, states)

    def _record(self, holding: Holding, sharing: Sharing, states: dict[object, object]) -> None:
        for name, state in states.items():
            if not isinstance(state, Tensor) or name == "step" or (not state.dim() and holding.parameter.dim()):
                continue  # Counters, and the like.
            if self._includes(holding, f"/{name}"):
                with self.out.guard(tag := f"{self.folder}/{holding.name}/{name}"), unobserved():
                    if any(isinstance(other, Tensor) and other.dtype == torch.uint8 for other in states.values()):
                        raise LeftOutError("an 8-bit optimizer's state is stored in another form than its values")
                    self.out.stats(tag, holding.part_of(state, sharing))


def _stepped(holdings: Sequence[Holding], sharing: Sharing) -> set[str]:
    """The names of those that an optimizer is about to change. Afterwards it may have cleared their gradients.

    Where each rank has its own expert, an idle one is still a part of the whole.
    """
    return {
        holding.name
        for holding in holdings
        if holding.parameter.grad is not None or (sharing.ranks > 1 and not sharing.claim_on(holding.parameter).is_copy)
    }


def _comparable(holding: Holding, sharing: Sharing) -> Tensor:
    """A weight's values, or both parts of a complex one, whose change is not that of its magnitudes."""
    values, stored = holding.weight(sharing).values, holding.stored_weight()
    if stored is None or not stored.is_complex():
        return values
    return torch.view_as_real(tensors.local_tensor(stored).resolve_conj())
