"""Rank 0 decides which of all ranks' sightings is the job's first NaN or Inf, and all ranks agree on where to stop."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from ..._base.display import printable
from ..._base.errors import NonFiniteError, SummaryError
from ..._base.notices import NONFINITE
from ..._flushing import Answer, Plugin
from ..._overview import does_harm
from ..._records import Batch, Key
from ..._records.findings import Findings
from ..._records.text import Text
from ..._session import Recorder
from ..._session.arguments import markdown_of

UNSEEN = "(unseen code)"
_TAG = "lbsummary/first_nonfinite"
_PROMISES = "promises"
_FLUSHES_FOR_PROMISES = 16  # By then, a rank that has not promised has left or does not look for NaN.
_PLACES = {
    "input": "in the input of",
    "forward": "in the forward pass of",
    "backward": "in the backward pass of",
    "weights": "in the weights of",
}


class Position(NamedTuple):
    """Where a watcher is in its run."""

    lap: int  # How often its steps have gone back.
    step: int
    previous_step: int  # The same as `step` at first.


class Stage(enum.IntEnum):
    """The parts of a step, in order."""

    BEFORE = 0  # The weights, as the step begins.
    FORWARD = 1
    BACKWARD = 2
    REDUCED = 3  # The gradients after the ranks have exchanged them.
    UPDATED = 4  # The weights after the optimizer.

    @property
    def may_be_skipped(self) -> bool:
        return self in (Stage.BACKWARD, Stage.REDUCED)


class Sighting(NamedTuple):
    """The first NaN or Inf that one rank saw in one step."""

    stage: Stage
    position: int  # In execution order, within the stage.
    module: str
    phase: str


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where the job's first NaN or Inf was made, not where it spread to.

    `phase` is "input", "forward", "backward" or "weights". `module` is the layer's name; for an input, that of the
    first layer to run; "(loss)" if the gradient was bad before it reached the model; and "(unseen code)" if it
    came from code that is no layer's, or that cannot be seen into.
    """

    step: int
    rank: int
    module: str
    phase: str

    def __str__(self) -> str:
        place = f"{_PLACES[self.phase]} '{printable(self.module)}' (phase: {self.phase})"
        if self.module == UNSEEN:
            place = f"by code that find_nan cannot see (phase: {self.phase})"
            return f"the first NaN or Inf was seen at step {self.step} on rank {self.rank}, and was made {place}"
        return f"the first NaN or Inf was made at step {self.step} on rank {self.rank}, {place}"


class _Own(NamedTuple):
    """What this rank has seen by itself."""

    found: NonFinite
    stage: Stage

    def was_skipped(self, now: Position) -> bool:
        return self.stage.may_be_skipped and self.found.step not in (now.step, now.previous_step)


class _FirstFinding:
    """The first NaN or Inf of one trainer. It is given the ranks' sightings in the order of steps and stages."""

    def __init__(self) -> None:
        self.first: NonFinite | None = None
        self._settled = False
        # A run of steps with bad gradients that have not reached the weights: its cause, last step and length.
        self._suspect: NonFinite | None = None
        self._last_bad_step: int | None = None
        self._bad_steps = 0

    def weigh(self, found: NonFinite, stage: Stage, previous_step: int, is_scaled: bool, has_stepped: bool) -> None:
        if self._settled:
            return
        same_step = self._last_bad_step == found.step
        continues = self._suspect is not None and (same_step or self._last_bad_step == previous_step)
        if stage.may_be_skipped:
            if not same_step:
                self._bad_steps = self._bad_steps + 1 if continues else 1
                # Bad sums without a new cause are the earlier step's, still accumulating.
                self._suspect = self._suspect if continues and stage == Stage.REDUCED else found
                self._last_bad_step = found.step
            if self.first is None and does_harm(is_scaled, self._bad_steps):
                self.first = self._suspect
            return
        self._settled = True
        if continues and (stage == Stage.BEFORE or (stage == Stage.UPDATED and same_step)):
            self.first = self._suspect  # The bad gradients were applied.
        elif self.first is None or has_stepped:
            self.first = found  # Any earlier bad gradients were skipped, and did no harm.


class Verdicts(Plugin[Findings]):
    """Carries each rank's sightings to rank 0, and its verdicts to the log and back to all ranks.

    With background flushes, the verdict reaches the ranks at different steps, and one that stopped alone would leave
    the others in a collective. So each rank answers it with a promise: it says how many steps it has begun, and begins
    no more while an answer can come. Rank 0 answers with the greatest count, at which all ranks then stop.

    It holds nothing of the model, as the Summary keeps it.
    """

    name = "search for NaN"

    def __init__(self, recorder: Recorder, prefix: str, stops: bool) -> None:
        self.optimizer_has_stepped = False
        self.position = Position(0, 0, 0)
        self._recorder, self._prefix, self._stops = recorder, prefix, stops
        self._own: _Own | None = None
        self._has_verdict = self._has_promised = False
        self._error: NonFiniteError | None = None
        self._steps: dict[str, int] = {}  # By the prefix of the blocks, as only some ranks may evaluate.
        self._begun: Counter[str] = Counter()
        self._last_to_begin: dict[str, int] | None = None
        # On rank 0:
        self._firsts: dict[str, _FirstFinding] = {}  # By trainer. Pipeline stages, whatever their prefix, share one.
        self._prefixes: dict[NonFinite, str] = {}
        self._promises: dict[int, tuple[Any, ...]] = {}
        self._flushes_with_promises = 0
        recorder.plugins.add(self)

    @property
    def first(self) -> NonFinite | None:
        finding = self._firsts.get(self._recorder.prefix)
        return None if finding is None else finding.first

    def position_of(self, step: int) -> Position:
        """For the present step. The first one's number may have changed since it began."""
        if len(self._steps) == 1 and self._begun.total() == 1:
            self.position = Position(0, step, step)
        return self.position if self.position.step == step else self.position._replace(step=step)

    def begin_step(self, step: int, prefix: str) -> None:
        """Raises NonFiniteError if this is where all ranks stop."""
        lap, latest, _ = self.position if self._steps else (0, step, step)
        if step != latest or not self._steps:
            self.position = Position(lap + 1 if step < latest else lap, step, latest)
        if self._steps.get(prefix) == step:
            return
        self._steps[prefix], begun = step, self._begun
        self._begun = begun + Counter([prefix])  # Before the look at the error, so that a promise covers this step.
        if self._error is None:
            return
        if self._recorder.size > 1:
            self._recorder.await_news(self._knows_where_to_stop)
            last = self._last_to_begin
            if last is None or any(count < last.get(name, 0) for name, count in begun.items()):
                return
        if (error := self.alarm(in_step=True)) is not None:
            raise error

    def key(self, step: int) -> Key:
        return Key(self.call, self._recorder.prefix + _TAG, step)

    def to_record(self, sighting: Sighting, position: Position, is_scaled: bool) -> Findings:
        """On any rank. Of each step and stage, the exchange keeps the earliest sighting."""
        rank, (lap, step, previous_step) = self._recorder.rank, position
        alone = NonFinite(step, rank, sighting.module, sighting.phase)
        if self._own is None or self._own.was_skipped(position):
            self._own = _Own(alone, sighting.stage)
        if self._stops and not sighting.stage.may_be_skipped:
            self._recorder.hurry()
        finding = (sighting.position, rank, sighting.module, sighting.phase, previous_step, self._prefix, is_scaled)
        return Findings(
            time.time(),
            {(lap, int(sighting.stage)): finding},
            f"find_nan must be set on every rank, and rank 0 lacks it. As far as rank {rank} saw, {alone}",
        )

    def process(self, own: dict[Key, Findings], points: Batch, last: bool) -> Answer:
        before = {trainer: finding.first for trainer, finding in self._firsts.items()}
        sightings = [
            (lap, key.step, stage, key.tag.removesuffix(_TAG), finding)
            for key, record in own.items()
            if key.tag != _PROMISES
            for (lap, stage), finding in record.first.items()
        ]
        for _, step, stage, trainer, (_, rank, module, phase, previous_step, prefix, is_scaled) in sorted(sightings):
            finding, found = self._firsts.setdefault(trainer, _FirstFinding()), NonFinite(step, rank, module, phase)
            finding.weigh(found, Stage(stage), previous_step, is_scaled, self.optimizer_has_stepped)
            if finding.first is None or finding.first is found:
                self._prefixes[found] = prefix
        texts: Batch = {}
        verdicts = {}
        for trainer, finding in self._firsts.items():
            if (first := finding.first) is not None and first != before.get(trainer):
                prefix = trainer + self._prefixes.get(first, self._prefix)
                verdict = f"under '{printable(prefix)}', {first}" if prefix else str(first)
                self._recorder.notices.digest.conclude(NONFINITE, self.call + trainer, verdict)
                texts[Key("text", prefix + _TAG, first.step)] = Text(time.time(), (0, 0), markdown_of(verdict, False))
                verdicts[trainer] = verdict, dataclasses.astuple(first)
        stops = self._where_to_stop(own.get(Key(self.call, _PROMISES, 0)))
        return Answer(texts, (verdicts, stops) if verdicts or stops else None)

    def learn(self, news: Any) -> None:
        (verdicts, stops), recorder = news, self._recorder
        self._has_verdict |= recorder.prefix in verdicts
        if stops:
            self._last_to_begin = stops.get(recorder.prefix, {})
        if verdicts and self._stops and self._error is None:
            verdict, fields = verdicts.get(recorder.prefix) or next(iter(verdicts.values()))
            self._error = NonFiniteError(verdict, NonFinite(*fields))
        if verdicts and not self._has_promised and recorder.size > 1:
            self._has_promised = True
            promise = Findings(time.time(), {recorder.rank: (recorder.prefix, dict(self._begun))}, "")
            with contextlib.suppress(SummaryError):  # This rank has closed meanwhile.
                recorder.add(Key(self.call, _PROMISES, 0), promise)

    def alarm(self, in_step: bool) -> Exception | None:
        if not in_step and self._recorder.size > 1:
            return None
        error, self._error = self._error, None
        return error

    def last_words(self) -> str:
        """Rank 0 may sit in a collective of the program's, and never hear of this rank's sighting."""
        if self._own is None or self._has_verdict or self.first is not None:
            return ""
        own, self._own = self._own, None
        if own.was_skipped(self.position):
            return ""
        return f"rank {own.found.rank} leaves before the job has a verdict. As far as it saw, {own.found}"

    def _knows_where_to_stop(self) -> bool:
        self._recorder.hurry()
        return self._last_to_begin is not None

    def _where_to_stop(self, promises: Findings | None) -> dict[str, dict[str, int]]:
        """For each trainer and prefix, the most steps that a rank has begun. Empty until all ranks have promised."""
        self._promises |= promises.first if promises else {}
        if self._promises:
            self._flushes_with_promises += 1
        if len(self._promises) < self._recorder.size and self._flushes_with_promises < _FLUSHES_FOR_PROMISES:
            return {}
        stops: dict[str, Counter[str]] = defaultdict(Counter)
        while self._promises:
            _, (trainer, begun) = self._promises.popitem()
            stops[trainer] |= Counter[str](begun)
        return {trainer: dict(counts) for trainer, counts in stops.items()}
