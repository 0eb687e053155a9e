"""What the rules remember of one tensor."""

import math
from dataclasses import dataclass, field

from .tags import Tensor

_NEVER = -(2**64)
_LEARNING = 2  # Records before a tensor has a past.
_SLOWEST_DRIFT = 0.01  # Decades a record.
_CATCHING_UP = 0.3
_ZEROS_AT_FIRST = 2  # So many are what a zero-initialised layer shows, and are no sign of one that is often idle.


@dataclass(slots=True, eq=False)
class Track:
    """Sizes are in decades: the logarithm of a level."""

    tensor: Tensor
    is_expert: bool
    step: int = _NEVER
    previous_step: int = _NEVER
    records: int = 0  # Those with a finite level above zero.
    size: float = 0.0  # The latest, less the movement that the whole family has shared.
    usual: float = 0.0  # Likewise.
    peak: float = 0.0
    scatter: float = 0.0  # The typical change from one record to the next.
    lows: int = 0  # Records in a row that were far below the usual size.
    fell_suddenly: bool = False
    has_lived: bool = False
    began_at_zero: bool = False
    idle: int = 0  # Records in a row with all zeros.
    idle_since: int = _NEVER
    longest_idle: int = 0
    last_ill: dict[str, int] = field(default_factory=dict)  # For each kind of anomaly, the number of its last record.

    @property
    def has_a_past(self) -> bool:
        return self.records >= _LEARNING

    @property
    def margin(self) -> float:
        """A restless tensor, or one with a short past, must stray farther to be an anomaly."""
        return 2 * self.scatter + 1 / self.records

    def learn(self, size: float, shared: float, is_small: bool) -> None:
        """Follow the size, but too slowly to follow an explosion. `is_small` holds it against the neighbours."""
        records = self.records = self.records + 1
        own = size - shared
        if records <= _LEARNING:
            self.usual, self.peak = own, size if records == 1 else max(size, self.peak)
            self.has_lived = True
        else:
            drift = 0.87 / records + _SLOWEST_DRIFT  # Enough for growth with the square of time, as in a warm-up.
            rise = drift + _CATCHING_UP if is_small else drift
            gap = own - self.usual
            self.usual += rise if gap > rise else -drift if gap < -drift else gap
            if size > self.peak:
                self.peak = min(size, self.peak + rise)
            jump = abs(own - self.size)
            self.scatter += ((jump if jump < 1 else 1) - self.scatter) / (records if records < 20 else 20)
        self.size = own

    def rest(self) -> None:
        """The level is zero."""
        if not self.idle:
            self.idle_since = self.step
        self.idle += self.step > self.previous_step or not self.idle
        self.began_at_zero |= not self.has_lived

    def wake(self) -> None:
        if self.has_lived or self.idle > _ZEROS_AT_FIRST:
            self.longest_idle = max(self.longest_idle, self.idle)
        self.idle = 0

    def rewind(self, step: int) -> None:
        """The records from this step on are replaced."""
        if step < self.step:
            self.records = 0
        if self.idle_since >= step:
            self.idle = 0
        self.lows = 0
        self.last_ill.clear()

    def falls_ill(self, kind: str, record: int, calm: float = math.inf) -> bool:
        """Notes an anomaly, and tells whether it is new: the first of its kind for `calm` records."""
        last, self.last_ill[kind] = self.last_ill.get(kind), record
        return last is None or record - last > calm
