"""The blocks of `Summary.timer`, which add up on each rank before the ranks' times meet."""

import contextlib
import time
from collections.abc import Iterator

from .._flushing import Plugin
from .._records import Key, Record
from .calls import ranks_record
from .recorder import Recorder


class Timers(Plugin[Record]):
    """One rank's running totals. Each is a draft, until a flush or, by the clock, its tag's next step."""

    name = "timers"

    def __init__(self, by_the_clock: bool) -> None:
        self._by_the_clock = by_the_clock
        self._totals: dict[str, dict[Key, float]] = {}  # By tag.

    @contextlib.contextmanager
    def block(self, recorder: Recorder, key: Key) -> Iterator[None]:
        """A block that raises is not counted, as its time is not that of the work."""
        wall_time, start = time.time(), time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        totals = self._totals.setdefault(key.tag, {})
        if self._by_the_clock and key not in totals:
            recorder.commit(list(totals))
            totals.clear()
        totals[key] = totals.get(key, 0.0) + seconds
        recorder.add(key, ranks_record(recorder, wall_time, totals[key], is_time=True), draft=True)

    def before_flush(self, closing: bool) -> None:
        if not self._by_the_clock:
            self._totals = {}
