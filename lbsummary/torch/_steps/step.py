"""What is known of one training step: its passes, and the readings of its gradients."""

from __future__ import annotations

import enum
import itertools
import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

_MOST_UNFOLDED = 8


class Phase(enum.Enum):
    """How far a step has come."""

    BEGUN = "has had no backward pass"
    BACKWARD = "is in a backward pass"
    ACCUMULATED = "has gradients, to which further passes may add"
    UPDATING = "is in an optimizer's step"
    APPLIED = "has been applied, or skipped by a scaler"
    FAILED = "was cut short by an exception"


class Moment(enum.IntEnum):
    """When gradients are read. Of a parameter's readings, the first in this order that is whole is written."""

    BLOCK_END = 1
    CLIPPING = 2
    UPDATE = 3
    BACKWARD_END = 4  # In case the program updates by hand.
    AFTER_UPDATE_BY_HAND = 5


class Topic(Protocol):
    """What a probe files its notes under. It is hashable."""

    def fold(self, notes: list[Any]) -> list[Any]:
        """Notes that say the same in less memory, if it can make them."""


@dataclass(eq=False)
class Pass:
    """One call into the model, with what the probes have noted in it. Passes that share their fate are joined."""

    entry: Hashable  # The module that was called. None for notes that were made outside any call.
    is_training: bool
    block: int | None  # The serial number of the block that it ran in.
    is_in_eval_mode: bool = False
    is_reached: bool = True  # False while it has a graph that no backward pass has reached.
    has_graph: Callable[[], object] = bool  # Whether that graph is still alive.
    is_finished: bool = False  # A backward pass has ended since.
    is_settled: bool = False  # An update has followed.
    is_stray: bool = False  # It has led to no update.
    is_dropped: bool = False  # Its gradients were cleared.
    has_failed: bool = False
    is_written: bool = False
    notes: dict[Any, list[Any]] = field(default_factory=dict)

    def note(self, topic: Topic, *notes: Any) -> None:
        kept = self.notes.setdefault(topic, [])
        kept += notes
        if len(kept) > _MOST_UNFOLDED:
            kept[:] = topic.fold(kept)

    def absorb(self, other: Pass) -> None:
        for topic, notes in other.notes.items():
            self.note(topic, *notes)
        other.notes = self.notes  # Its hooks may yet note a gradient.

    @property
    def fate(self) -> Hashable:
        """What it shares with the passes that it may be joined with."""
        if not self.is_reached and self.has_graph():
            return self
        try_ = (self.block, self.is_finished, self.is_settled, self.has_failed, self.is_dropped)
        return self.entry, self.is_training, self.is_in_eval_mode, self.is_reached, self.is_stray, self.is_written, try_


@dataclass(eq=False)
class Reading:
    """Some parameters' gradients at one moment. The sets hold their names."""

    moment: Moment
    block: int | None
    found: set[str] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)  # Those of which this rank knows that they are. Rank 0 tells the rest.
    errors: dict[str, Exception] = field(default_factory=dict)  # Why a gradient that is there could not be read.
    notes: dict[Any, Any] = field(default_factory=dict)  # By probe.
    is_applied: bool = False  # Whether an optimizer has taken the gradients just as they are here.
    is_written: bool = False

    def keep_only(self, names: Collection[str]) -> None:
        self.withdraw({name for name in (*self.found, *self.errors) if name not in names})

    def withdraw(self, names: Collection[str]) -> None:
        self.found.difference_update(names)
        self.whole.difference_update(names)
        for name in self.errors.keys() & names:
            del self.errors[name]


@dataclass(eq=False)
class Step:
    """One training step under one prefix."""

    number: int
    is_told: bool  # Whether the program gave the number.
    phase: Phase = Phase.BEGUN
    wall_time: float = field(default_factory=time.time)
    passes: list[Pass] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    read_at: dict[str, list[Reading]] = field(default_factory=dict)  # The same, for each parameter that has any.
    applied: set[str] = field(default_factory=set)  # The parameters whose gradients are final.
    updaters: set[Hashable] = field(default_factory=set)  # The optimizers that have stepped.
    has_block: bool = False
    has_training: bool = False
    has_backward: bool = False
    has_loss: bool = False
    clearings: int = 0  # How often its gradients were cleared without an update.
    moves: int = 0  # How often its weights changed without one.
    writings: int = 0  # How often it was written whole as a training step.
    is_rewritten: bool = False  # Whether it has had a backward pass since.

    @property
    def is_updated_in_vain(self) -> bool:
        """Whether an optimizer has followed its training passes, although no backward pass has reached them."""
        return self.has_training and bool(self.updaters) and not self.has_backward

    @property
    def pass_before_last(self) -> Pass | None:
        return self.passes[-2] if len(self.passes) > 1 else None

    def add_reading(self, reading: Reading) -> None:
        self.readings.append(reading)
        for name in reading.found:
            self.read_at.setdefault(name, []).append(reading)

    def withdraw(self, moment: Moment, names: Collection[str]) -> None:
        for name in self.read_at.keys() & names:
            for reading in [one for one in self.read_at[name] if one.moment is moment]:
                reading.withdraw([name])
                self.read_at[name].remove(reading)
            if not self.read_at[name]:
                del self.read_at[name]

    def forget_readings(self, is_outdated: Callable[[Reading], bool] = lambda _: False) -> None:
        """Those that are outdated, and all of gradients that are not final."""
        readings, self.readings, self.read_at = self.readings, [], {}
        for reading in readings:
            if is_outdated(reading):
                self.applied -= reading.found
                continue
            reading.keep_only(self.applied)
            if reading.found or reading.errors:
                self.add_reading(reading)

    def join_passes(self) -> None:
        by_fate: dict[Hashable, Pass] = {}
        for one in self.passes:
            first = by_fate.setdefault(one.fate, one)
            if first is not one:
                first.absorb(one)
        self.passes = list(by_fate.values())

    def find_strays(self) -> None:
        """A pass that no backward pass has reached is stray, if its like was reached or if it looks like an evaluation.

        The others count, such as that of a generator whose output is detached.
        """
        recent = [one for one in self.passes if one.is_training and not one.is_settled]
        reached = {one.entry for one in recent if one.is_reached and not one.is_dropped}
        is_trained = any(one.is_reached and not one.is_in_eval_mode for one in recent)
        for one in recent:
            is_passed_over = one.entry in reached or (one.is_in_eval_mode and is_trained)
            one.is_stray = one.is_dropped or (is_passed_over and not one.is_reached)


class Writing(NamedTuple):
    """What there is to write of a step, and where in the log it goes."""

    number: int
    lap: int  # How often the steps have gone back.
    repeat: int  # A step that goes on after a flush is written again, in place of the first time.
    is_over: bool  # Whether the program has gone on, or has flushed. Otherwise the step only looks complete.
    is_first: bool  # Otherwise it only adds to what was written at this place.
    passes: list[Pass]
    strays: list[Pass]
    gradients: dict[str, list[Reading]]  # By parameter: the readings to choose from, the best first.
    errors: dict[str, Exception]  # For the parameters whose gradients are there, but have no reading.

    @property
    def readings(self) -> list[Reading]:
        """All that the gradients have, each once."""
        return list(dict.fromkeys(itertools.chain.from_iterable(self.gradients.values())))

    @property
    def applied(self) -> set[str]:
        """The parameters whose readings include the one for the update. If its copies differ, that is a fault."""
        return set[str]().union(*(one.found if one.is_applied else one.whole for one in self.readings))

    def notes(self) -> dict[Any, list[Any]]:
        """Those of all passes that count."""
        joined: dict[Any, list[Any]] = {}
        for one in self.passes:
            for topic, notes in one.notes.items():
                joined.setdefault(topic, []).extend(notes)
        return joined
