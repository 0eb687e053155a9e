"""Sorts a log's points by step in a temporary database, and decides which of them replace others.

A point replaces its tag's points from its step on, but never one that was written later. Two files that log one tag at
the same time are no restart, so neither replaces the other's points.
"""

import contextlib
import itertools
import marshal
import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..terminal import InputError
from .points import Value, is_finite


class Point(NamedTuple):
    """A point of a log, or a restart marker, which has no tag."""

    step: int
    tag: str | None
    value: Value
    wall_time: float
    path: str


@dataclass
class _Stint:
    """One file's points of one tag, as far as they are read."""

    number: int
    path: str
    began: float
    last_step: float = math.inf


def by_step(points: Iterable[Point]) -> Iterator[Point]:
    """The points that are not replaced. They must come file by file."""
    try:
        import sqlite3  # A Python that was built from source may lack it, and few logs need it.
    except ImportError as error:
        raise InputError(f"a log's steps are out of order, and sorting them needs sqlite3 ({error})") from None

    try:
        with contextlib.closing(sqlite3.connect("")) as database:  # One with no name is a temporary file.
            table = _Table(database)
            for point in points:
                table.add(point)
            yield from table.points()
    except sqlite3.Error as error:
        raise InputError(f"cannot sort a log's steps in a temporary file ({error}). Set TMPDIR") from None


class _Table:
    """The points that stand so far."""

    def __init__(self, database: Any) -> None:
        self._execute = database.execute
        self._tags: dict[str, int] = {}
        self._stints: dict[str, _Stint] = {}  # The latest of each tag.
        self._ends = array("d")  # The time of each stint's last point.
        self._positions = itertools.count()
        self._path, self._first_stint_in_file = "", 0
        database.create_function("end_of", 1, self._ends.__getitem__)
        self._execute(
            "CREATE TABLE points (tag, step, stint, time, position, value, PRIMARY KEY (tag, step, stint)) "
            "WITHOUT ROWID"
        )

    def add(self, point: Point) -> None:
        if point.path != self._path:
            self._path, self._first_stint_in_file = point.path, len(self._ends)
        if point.tag is None:
            self._execute(
                "DELETE FROM points WHERE step >= ? AND (stint >= ? OR time <= ?)",
                (point.step, self._first_stint_in_file, point.wall_time),
            )
            return
        tag, stint = self._tags.setdefault(point.tag, len(self._tags)), self._stint_of(point.tag, point)
        if point.step < stint.last_step:
            self._execute(
                "DELETE FROM points WHERE tag = ? AND step >= ? AND (stint = ? OR end_of(stint) <= ?)",
                (tag, point.step, stint.number, stint.began),
            )
        stint.last_step = point.step
        value = marshal.dumps(point.value)  # SQLite has no NaN.
        row = tag, point.step, stint.number, point.wall_time, next(self._positions), value
        self._execute("REPLACE INTO points VALUES (?, ?, ?, ?, ?, ?)", row)

    def points(self) -> Iterator[Point]:
        tags = list(self._tags)
        rows = self._execute("SELECT step, tag, value, time FROM points ORDER BY step, position")
        points = (Point(step, tags[tag], marshal.loads(value), time, "") for step, tag, value, time in rows)
        for _, of_one_step in itertools.groupby(points, lambda point: point.step):
            rivals: dict[str | None, list[Point]] = {}
            for point in of_one_step:
                rivals.setdefault(point.tag, []).append(point)
            for of_one_tag in rivals.values():
                yield max(reversed(of_one_tag), key=_precedence)

    def _stint_of(self, tag: str, point: Point) -> _Stint:
        stint = self._stints.get(tag)
        if stint is None or stint.path != point.path:
            stint = self._stints[tag] = _Stint(len(self._ends), point.path, point.wall_time)
            self._ends.append(point.wall_time)
        stint.began = min(stint.began, point.wall_time)
        self._ends[stint.number] = max(self._ends[stint.number], point.wall_time)
        return stint


def _precedence(point: Point) -> tuple[bool, float]:
    """Where two writers share a step, the later point stands, but no number hides a NaN or Inf."""
    return not is_finite(point.value), point.wall_time
