"""Records the weights and gradients of one step, which may have several blocks and several optimizers."""

from collections.abc import Sequence
from typing import NamedTuple

from .._kernels import Soon, then, together
from .._records import Key
from .._stats import Measurement
from ._holdings import Holding, NotYetReducedError, Part, Sharing
from ._lockstep import Lockstep
from ._omissions import FAILURES
from ._options import Options
from ._report import Blob
from ._scribe import Scribe, tolerance_for
from ._tensors import unobserved

_TOTAL = "gradients/total_2norm"


class _Term(NamedTuple):
    """One gradient's share of the total norm."""

    piece: str | None
    tolerance: float
    measured: Soon[Measurement]


class Parameters:
    """A weight is recorded once. A gradient is replaced by each later block's, until an optimizer has applied it."""

    def __init__(self, scribe: Scribe, options: Options, lockstep: Lockstep) -> None:
        self.blobs: dict[str, Blob] = {}
        self._scribe, self._options, self._lockstep = scribe, options, lockstep
        self._weighed: set[str] = set()
        self._applied: set[str] = set()
        self._terms: dict[str, _Term] = {}
        self._missing: dict[str, Exception] = {}
        self._total_is_due = self._is_trained = False
        self._fingerprints: set[Key] = set()
        self._presumed: dict[str, dict[str, Soon[Measurement]]] = {"weights": {}, "gradients": {}}

    @property
    def has_gradients(self) -> bool:
        """Also if they had to be left out."""
        return bool(self._terms or self._missing)

    def record(self, holdings: Sequence[Holding], sharing: Sharing, gradients: bool = True) -> None:
        for holding in holdings:
            self._is_trained |= holding.parameter.grad is not None
            if holding.name not in self._weighed:
                self._weighed.add(holding.name)
                self._record_weight(holding, sharing)
            if gradients and self._options.takes_gradients and holding.name not in self._applied:
                self._record_gradient(holding, sharing)

    def mark_applied(self, holdings: Sequence[Holding]) -> None:
        names = [
            holding.name for holding in holdings if holding.name in self._terms and holding.parameter.grad is not None
        ]
        self._applied.update(names)
        self._scribe.commit([f"gradients/{name}" for name in names])

    def record_total(self) -> None:
        if not self._total_is_due:
            return
        self._total_is_due, scribe = False, self._scribe
        with scribe.guard(_TOTAL):
            scribe.gap("2norm", _TOTAL, is_open=bool(self._missing))
            if shards := [term.measured for term in self._terms.values() if term.piece is None]:
                scribe.record(scribe.key("2norm", _TOTAL), then(together(shards), _merged_moments), 0.0, _TOTAL)
            for name, (piece, tolerance, measured) in self._terms.items():
                if piece is not None:
                    moments = then(together([measured]), _merged_moments)
                    scribe.record(scribe.key("2norm", _TOTAL, f"{name}@{piece}"), moments, tolerance, _TOTAL)

    def send_fingerprints(self) -> None:
        scribe = self._scribe
        for kind, measured in self._presumed.items():
            with scribe.guard(kind):
                self._fingerprints.add(
                    self._lockstep.send(scribe.prefix + kind, scribe.step, measured, self._is_trained)
                )

    def close(self) -> None:
        """No block of this step will follow."""
        self.record_total()
        for name, error in self._missing.items():
            self._say_missing(name, error)
        self._scribe.recorder.commit(list(self._fingerprints))

    def _record_weight(self, holding: Holding, sharing: Sharing) -> None:
        tag = f"weights/{holding.name}"
        if self._options.weights and self._options.includes(holding.name, holding.layer, tag):
            with self._scribe.guard(tag):
                with unobserved():
                    part = holding.weight(sharing)
                self._blob_of(holding, part).data = measured = self._scribe.stats(tag, part)
                if part.is_presumed:
                    self._presumed["weights"][holding.name] = measured

    def _record_gradient(self, holding: Holding, sharing: Sharing) -> None:
        name, tag = holding.name, f"gradients/{holding.name}"
        try:
            with unobserved():
                part = holding.gradient(sharing)
            if part is None:
                return
            if self._options.includes(name, holding.layer, tag):
                self._blob_of(holding, part).diff = measured = self._scribe.stats(tag, part, draft=True)
            else:
                measured = self._scribe.measure(part) if part.counts else Measurement()
        except FAILURES as error:
            self._missing[name] = error.with_traceback(None)
            if not isinstance(error, NotYetReducedError):
                self._say_missing(name, error)
        else:
            self._missing.pop(name, None)
            self._terms[name] = _Term(part.piece, tolerance_for(part), measured if part.counts else Measurement())
            if part.is_presumed:
                self._presumed["gradients"][name] = measured
        self._total_is_due = True

    def _say_missing(self, name: str, error: Exception) -> None:
        self._scribe.leave_out(_TOTAL, error)
        self._scribe.leave_out(f"gradients/{name}", error)

    def _blob_of(self, holding: Holding, part: Part) -> Blob:
        return self.blobs.setdefault(holding.name, Blob(holding.name, holding.layer, tuple(part.values.shape)))


def _merged_moments(ready: Sequence[Measurement]) -> Measurement:
    return Measurement.merge([Measurement(one.moments) for one in ready])
