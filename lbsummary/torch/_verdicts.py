"""Carries each rank's sightings to rank 0, and its verdicts to the log and back to all ranks."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from .._base.errors import NonFiniteError
from .._base.notices import NONFINITE
from .._flushing import Answer, Plugin
from .._records import Batch, Key
from .._records.findings import Findings
from .._records.text import Text
from .._session import Recorder
from .._session.arguments import markdown_of
from ._judge import Judge, NonFinite, Sighting, Stage

_TAG = "lbsummary/first_nonfinite"
_NEWS_SECONDS = 0.5  # Ample for a verdict to reach all ranks.
_LONGEST_DELAY = 2.0


class Verdicts(Plugin[Findings]):
    """One for each watcher that looks for NaN. It holds nothing of the model, as the Summary keeps it."""

    name = "search for NaN"

    def __init__(self, recorder: Recorder, prefix: str, stops: bool, scaler_is_in_use: Callable[[], bool]) -> None:
        self.optimizer_has_stepped = False
        self.step: int | None = None
        self.previous_step: int | None = None
        self._recorder, self._prefix, self._stops, self._scaler_is_in_use = recorder, prefix, stops, scaler_is_in_use
        self._judges: dict[str, Judge] = {}  # By trainer. Pipeline stages, whatever their prefix, share one.
        self._prefixes: dict[NonFinite, str] = {}
        self._began_at, self._step_seconds = time.monotonic(), math.inf
        self._own: tuple[NonFinite, Stage] | None = None
        self._has_verdict = False
        self._alarm: _Alarm | None = None
        recorder.plugins.add(self)

    @property
    def first(self) -> NonFinite | None:
        judge = self._judges.get(self._recorder.prefix)
        return None if judge is None else judge.first

    def begin_step(self, step: int) -> None:
        now = time.monotonic()
        self._began_at, self._step_seconds = now, now - self._began_at
        self.previous_step, self.step = self.step, step
        if (alarm := self._alarm) is not None:
            alarm.steps_begun += 1

    def key(self, step: int) -> Key:
        return Key(self.call, self._recorder.prefix + _TAG, step)

    def to_record(self, sighting: Sighting, step: int, previous_step: int | None) -> Findings:
        """On any rank. Of each step and stage, the exchange keeps the earliest sighting."""
        rank = self._recorder.rank
        alone = NonFinite(step, rank, sighting.module, sighting.phase)
        if self._own is None or (self._own[1].may_be_skipped and self._own[0].step not in (step, previous_step)):
            self._own = alone, sighting.stage
        if self._stops and not sighting.stage.may_be_skipped:
            self._recorder.hurry()
        finding = (sighting.position, rank, sighting.module, sighting.phase, previous_step, self._prefix)
        return Findings(
            time.time(),
            {int(sighting.stage): finding},
            f"find_nan must be set on every rank, and rank 0 lacks it. As far as rank {rank} saw, {alone}",
        )

    def process(self, sightings: dict[Key, Findings], points: Batch, last: bool) -> Answer:
        before = {trainer: judge.first for trainer, judge in self._judges.items()}
        for key, record in sorted(sightings.items(), key=lambda item: item[0].step):
            judge = self._judges.setdefault(key.tag.removesuffix(_TAG), Judge(self._scaler_is_in_use))
            for stage, (_, rank, module, phase, previous_step, prefix) in sorted(record.first.items()):
                found = NonFinite(key.step, rank, module, phase)
                judge.weigh(found, Stage(stage), previous_step, self.optimizer_has_stepped)
                if judge.first is None or judge.first is found:
                    self._prefixes[found] = prefix
        texts: Batch = {}
        news = {}
        for trainer, judge in self._judges.items():
            if (first := judge.first) is not None and first != before.get(trainer):
                prefix = trainer + self._prefixes.get(first, self._prefix)
                verdict = f"under '{prefix}', {first}" if prefix else str(first)
                self._recorder.notices.digest.conclude(NONFINITE, self.call + trainer, verdict)
                texts[Key("text", prefix + _TAG, first.step)] = Text(time.time(), (0, 0), markdown_of(verdict, False))
                news[trainer] = verdict, dataclasses.astuple(first)
        return Answer(texts, (news, *self._when_to_stop()) if news else None)

    def learn(self, news: Any) -> None:
        verdicts, due_step, most_steps = news
        self._has_verdict |= self._recorder.prefix in verdicts
        if self._stops and self._alarm is None:
            verdict, fields = verdicts.get(self._recorder.prefix) or next(iter(verdicts.values()))
            self._alarm = _Alarm(NonFiniteError(verdict, NonFinite(*fields)), due_step, most_steps, time.monotonic())

    def alarm(self, in_step: bool) -> Exception | None:
        """News from the background arrives at different times, and a rank that stops alone strands the others."""
        if (alarm := self._alarm) is None:
            return None
        is_idle = not alarm.steps_begun and time.monotonic() > alarm.learnt_at + _LONGEST_DELAY
        is_due = self.step is None or self.step >= alarm.due_step or alarm.steps_begun > alarm.most_steps
        if not (in_step or is_due or is_idle or self._recorder.size == 1):
            return None
        self._alarm = None
        return alarm.error

    def last_words(self) -> str:
        """Rank 0 may sit in a collective of the program's, and never hear of this rank's sighting."""
        if self._own is None or self._has_verdict or self.first is not None:
            return ""
        found, stage = self._own
        self._own = None
        if stage.may_be_skipped and found.step not in (self.step, self.previous_step):
            return ""
        return f"rank {found.rank} leaves before the job has a verdict. As far as it saw, {found}"

    def _when_to_stop(self) -> tuple[int, int]:
        """A step that no rank can have begun before it has the news, and a bound in case steps begin anew."""
        steps = 2 + math.ceil(_NEWS_SECONDS / max(self._step_seconds, 1e-3))
        step = self.step or 0
        stride = 1 if self.previous_step is None else max(step - self.previous_step, 1)
        return step + steps * stride, 2 * steps


@dataclasses.dataclass
class _Alarm:
    error: NonFiniteError
    due_step: int
    most_steps: int
    learnt_at: float
    steps_begun: int = 0
