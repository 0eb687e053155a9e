"""`lbsummary diff` of event logs: the first step and tensor at which two runs part, and how the difference grows."""

import heapq
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._base.display import counted, first_few, printable, table
from ..._overview.tags import tensor_of
from ..terminal import COULD_NOT_RUN, FINE, FOUND, InputError, Progress, complain_below_results
from .comparison import Comparison, Points, Result
from .places import Place, Sizes
from .points import source_of
from .run import OutOfOrder, Run, Step

_STEPS_AFTER, _RECORDS_AFTER = 16, 4  # How far the runs are followed once they have parted: steps, and those of layers.
_JUMP = 3  # A difference jumps if it is so many times the greatest before it.
_ROUNDING = 1e-7  # That of the float32 in which logs hold their scalars.
_MOST_JUMPS, _MOST_NAMES = 5, 3
_FEWEST_DIGITS, _MOST_DIGITS = 6, 17
_TIME = re.compile(r"\d{10}\.\d+")


def diff(locations: Sequence[str], globs: Sequence[str], rtol: float, atol: float, common: bool) -> int:
    """Compares two runs, and the runs within them that `add_scalars` makes. `common` excuses what one run lacks."""
    places = [Place(location) for location in locations]
    runs_a, runs_b = map(_runs_in, places)
    walks = {name: _walked([runs_a[name], runs_b[name]], globs, rtol, atol) for name in runs_a if name in runs_b}
    lone = [side for name, side in (runs_a | runs_b).items() if name not in walks and _has_numbers(side, globs)]
    sides = [*runs_a.values(), *runs_b.values()]
    problems = [problem for place in places for problem in place.unread]
    problems += [problem for side in sides for problem in (*side.run.damage.values(), *side.run.failures)]
    parted = {name: walk for name, walk in walks.items() if walk.first is not None}
    is_lacking = not common and (bool(lone) or any(walk.has_unmatched for walk in walks.values()))

    tolerances = f"rtol {rtol:g}, atol {atol:g}"
    sections: list[str] = []
    if parted:
        name = min(parted, key=lambda name: parted[name].growth[0].step)
        sections += _report(parted[name], f" of {name}" if name else "", tolerances)
    elif any(walk.steps for walk in walks.values()):
        sections.append(_agreement(list(walks.values()), tolerances, is_lacking, is_whole=not problems))
        if rtol < _ROUNDING:
            sections.append("Logs hold their scalars only as float32, so the runs may still differ in the last bits.")
    else:
        names = " and ".join(runs[""].name for runs in (runs_a, runs_b))
        problems.insert(0, f"{names} have no {'chosen number' if globs else 'number'} in common")
    omissions = [line for walk in walks.values() for line in _omissions(walk)]
    if lone:
        omissions.append(f"{counted(len(lone), 'run')} that the other side lacks: {_some(side.name for side in lone)}")
    if omissions:
        sections.append("\n".join(["Not compared:", *(printable(f"  {line}") for line in omissions)]))
    if sections:
        print("\n\n".join(sections))
    complain_below_results(problems)
    if problems:
        return COULD_NOT_RUN
    return FOUND if parted or is_lacking else FINE


def _runs_in(place: Place) -> dict[str, "_Side"]:
    """By their paths within the run at a place, which is the folder's own, or else the only one in it."""
    runs = place.runs()
    own, *others = runs
    if not all(name.startswith(own.rstrip("/") + "/") for name in others):
        raise InputError(f"{place.name} holds several runs, so name one: {_some(runs)}")
    sides = {name.removeprefix(own).lstrip("/"): _Side(name, files, place) for name, files in runs.items()}
    # `add_hparams` names its runs by the time, so they are matched in order.
    trials = [name for name in sides if _TIME.fullmatch(name)]
    for number, name in enumerate(trials, 1):
        sides[f"trial {number}"] = sides.pop(name)
    return sides


def _walked(sides: Sequence["_Side"], globs: Sequence[str], rtol: float, atol: float) -> "_Walk":
    with Progress() as progress:
        while True:
            try:
                walk = _Walk(sides, globs, rtol, atol)
                walk.run(progress)
                return walk
            except OutOfOrder:  # That run will sort its steps this time.
                for side in sides:
                    side.run.rewind()


def _has_numbers(side: "_Side", globs: Sequence[str]) -> bool:
    """Whether a run has a point that would be compared."""
    nothing = _Side("", {}, side.run.place)
    return _walked([side, nothing], globs, 0.0, 0.0).has_unmatched


class _Side:
    """One of the two runs."""

    def __init__(self, name: str, files: Sizes, place: Place) -> None:
        self.name, self.files, self.run = name, files, Run(name, place)

    def steps(self, progress: Progress) -> Iterator[Step]:
        yield from self.run.read(self.files, progress)
        yield from self.run.window()


class _Unmatched:
    """What one run has and the other lacks."""

    def __init__(self) -> None:
        self.steps, self.first_step, self.last_step = 0, 0, 0
        self.tags: dict[str, None] = {}  # Those that the other run lacks at a step that both have.


class _Growth(NamedTuple):
    """A row of the table along the steps."""

    step: int
    differing: str
    worst: Result | None
    jump: str


class _Compared(NamedTuple):
    step: int
    results: list[Result]

    @property
    def has_layers(self) -> bool:
        return _has_layers(result.source for result in self.results)


class _Walk:
    """One pass over both runs, step by step, which stops comparing soon after they have parted."""

    def __init__(self, sides: Sequence[_Side], globs: Sequence[str], rtol: float, atol: float) -> None:
        self.sides, self.unmatched = sides, (_Unmatched(), _Unmatched())
        self.comparison = Comparison([side.run.kinds for side in sides], globs, rtol, atol)
        self.steps, self.tags = 0, set[str]()  # Those that were compared.
        self.first: Result | None = None
        self.layers: _Compared | None = None  # The step for the table along the layers.
        self.growth: list[_Growth] = []
        self.stopped_at: int | None = None
        self._steps_after = self._records_after = 0
        self._greatest = 0.0

    @property
    def has_unmatched(self) -> bool:
        """Whether one run has a step or a compared tag that the other lacks."""
        return any(unmatched.steps or unmatched.tags for unmatched in self.unmatched)

    def run(self, progress: Progress) -> None:
        streams = [zip(side.steps(progress), itertools.repeat(index)) for index, side in enumerate(self.sides)]
        merged = heapq.merge(*streams, key=_step_of)
        has_layers = False
        for step, group in itertools.groupby(merged, _step_of):
            points: list[Points] = [{}, {}]
            for (_, found), index in group:
                points[index] = found
            if tags := self._match(step, points):
                has_layers |= (is_record := _has_layers(tags))
                self.steps += 1
                self.tags.update(tags)
                if (results := self.comparison.results(points[0], points[1], tags)) or self.growth:
                    self._note(step, results, is_record)
            has_enough = self._steps_after >= _STEPS_AFTER and (self._records_after >= _RECORDS_AFTER or not has_layers)
            if self.growth and has_enough:
                # The rest is only read, as a restart in it may replace the points that were compared.
                last_step = max((later for (later, _), _ in merged), default=None)
                self.stopped_at = None if last_step is None else step
                return

    def _match(self, step: int, points: Sequence[Points]) -> list[str]:
        """The tags that both runs have at a step. The rest is noted."""
        takes = self.comparison.takes
        taken = [
            {tag: None for tag in one if takes(tag, side) and one[tag] is not None} for side, one in enumerate(points)
        ]
        # A scalar is not compared with a histogram.
        (a, b), (taken_of_a, taken_of_b) = points, taken
        shared = {tag: None for tag in taken_of_a if tag in taken_of_b and type(a[tag]) is type(b[tag])}
        for own, other, unmatched in zip(taken, taken[::-1], self.unmatched, strict=True):
            if own and not other:
                unmatched.first_step = unmatched.first_step if unmatched.steps else step
                unmatched.steps, unmatched.last_step = unmatched.steps + 1, step
            elif len(own) > len(shared):
                unmatched.tags.update((tag, None) for tag in own if tag not in shared)
        return list(shared)

    def _note(self, step: int, results: list[Result], is_record: bool) -> None:
        differing = [result for result in results if result.differs]
        self.first = self.first or differing[0]
        if differing and (self.layers is None or (is_record and not self.layers.has_layers)):
            self.layers = _Compared(step, results)
        worst = max(differing, key=lambda result: result.error, default=None)
        jump = _jump(worst.error, self._greatest) if worst and self.growth else ""
        self._greatest = max(self._greatest, worst.error if worst else 0)
        self._steps_after += 1
        if is_record:
            self._records_after += 1
        is_due = self._steps_after.bit_count() == 1 or (is_record and self._records_after <= _RECORDS_AFTER)
        if is_due or (jump and len(self.growth) < _STEPS_AFTER):
            self.growth.append(_Growth(step, f"{len(differing):,} of {len(results):,}" if worst else "0", worst, jump))


def _step_of(item: tuple[Step, int]) -> int:
    (step, _), _ = item
    return step


def _has_layers(tags: Iterable[str]) -> bool:
    return any(tensor_of(tag).is_of_a_layer for tag in tags)


def _jump(error: float, greatest_before: float) -> str:
    factor = error / max(greatest_before, _ROUNDING)
    if not factor > _JUMP:
        return ""
    return f"x{factor:,.0f}" if factor < 1e7 else f"x{factor:.0e}"


def _agreement(walks: Sequence[_Walk], tolerances: str, is_lacking: bool, is_whole: bool) -> str:
    tags, steps = sum(len(walk.tags) for walk in walks), max(walk.steps for walk in walks)
    extent = (
        f"{counted(tags, 'tag')} at {counted(steps, 'step')} that {'both runs have' if is_whole else 'could be read'}"
    )
    if is_lacking:
        return f"The runs differ: one lacks steps or tags of the other. They agree in {extent} ({tolerances})."
    return f"No difference in {extent} ({tolerances})."


def _report(walk: _Walk, of_run: str, tolerances: str) -> Iterator[str]:
    """For runs that have parted."""
    assert walk.first is not None and walk.layers is not None
    first, (step, results) = walk.first, walk.layers
    values = " ".join(filter(None, (first.statistic, " against ".join(_values(first)))))
    yield printable(f"First difference: step {walk.growth[0].step}, {first.source}{of_run}: {values} ({tolerances})")
    if len(results) > 1:
        header = (f"step {step}, in the order of computing", "statistic", "A", "B", "difference", "jump")
        yield table(header, list(_along_the_layers(results)), "<<>>>>")
    if len(walk.growth) > 1:
        rows = [
            (str(step), differing, *((f"{worst.error:.1e}", jump, worst.source) if worst else ("", "", "")))
            for step, differing, worst, jump in walk.growth
        ]
        yield table(("step", "differ", "greatest", "jump", "in"), rows, ">>>><")


def _along_the_layers(results: Sequence[Result]) -> Iterator[tuple[str, ...]]:
    """A few rows: the first difference, the greatest jumps, the row before each, and the last of each family."""
    before = list(itertools.accumulate((result.error for result in results), max, initial=_ROUNDING))
    first = next(index for index, result in enumerate(results) if result.differs)
    jumps = [index for index in range(first + 1, len(results)) if _jump(results[index].error, before[index])]
    jumps = heapq.nlargest(_MOST_JUMPS, jumps, key=lambda index: results[index].error / before[index])
    ends = {tensor_of(result.source).family: index for index, result in enumerate(results) if index >= first}
    for index in sorted({max(first - 1, 0), first, *jumps, *(index - 1 for index in jumps), *ends.values()}):
        result = results[index]
        error = f"{result.error:.1e}" if result.error else "0"
        jump = _jump(result.error, before[index]) if result.differs and index else ""
        yield result.source, result.statistic, *_values(result), error, jump


def _values(result: Result) -> tuple[str, str]:
    """Both values, with enough digits to tell them apart if they differ."""
    for digits in range(_FEWEST_DIGITS, _MOST_DIGITS + 1):
        a, b = f"{result.a:.{digits}g}", f"{result.b:.{digits}g}"
        if a != b or not result.differs:
            break
    return a, b


def _omissions(walk: _Walk) -> Iterator[str]:
    if walk.stopped_at is not None:
        yield f"anything after step {walk.stopped_at}, as the runs have parted"
    for index, (side, other, unmatched) in enumerate(zip(walk.sides, walk.sides[::-1], walk.unmatched, strict=True)):
        only = f"only in {side.name}"
        if unmatched.steps:
            span = f"{unmatched.first_step} to {unmatched.last_step}" if unmatched.steps > 1 else unmatched.first_step
            yield f"{counted(unmatched.steps, 'step')} {only}: {span}"
        their_sources = {source_of(*item)[0] for item in other.run.kinds.items()}
        lone = [(tag, kind) for tag, kind in side.run.kinds.items() if tag not in other.run.kinds]
        parts = [source_of(tag, kind) for tag, kind in lone if walk.comparison.takes(tag, index)]
        if sources := dict.fromkeys(source for source, _ in parts if source not in their_sources):
            yield f"{counted(len(sources), 'tag')} {only}: {_some(sources)}"
        if names := dict.fromkeys(name or source for source, name in parts if source in their_sources):
            yield f"statistics {only}: {', '.join(names)}"
        if gaps := [tag for tag in unmatched.tags if tag in other.run.kinds]:
            yield f"{counted(len(gaps), 'tag')} at steps where {other.name} lacks them: {_some(gaps)}"
    for reason, tags in walk.comparison.left_out.items():
        yield f"{reason}: {_some(tags)}"


def _some(names: Iterable[str]) -> str:
    return first_few(names, _MOST_NAMES)
