"""`lbsummary show`: finds the runs, reads them and prints them, once or whenever they grow."""

import copy
import posixpath
import shutil
import sys
from collections.abc import Iterable, Sequence
from time import sleep

from ..terminal import COULD_NOT_RUN, FINE, InputError, Progress, complain_below_results
from .contents import Contents
from .page import page
from .places import Place, Sizes
from .run import OutOfOrder, Run
from .verdict import Verdict, verdict_of

_PAUSE = 2.0
_CLEAR = "\x1b[H\x1b[2J"


def show(locations: Sequence[str], globs: Sequence[str], follow: bool) -> int:
    runs = Runs(locations, globs, follow)
    if not follow:
        runs.read()
        if runs.by_name:
            print(runs.page())
        return runs.status()
    shown = None
    try:
        while True:
            runs.read()
            if (text := runs.page() if runs.by_name else "Waiting for event files") != shown:
                print(_CLEAR + _first_screen(text) if sys.stdout.isatty() else text + "\n", flush=True)
                shown = text
                runs.status()
            sleep(_PAUSE)
    except KeyboardInterrupt:  # The usual way to stop following.
        return runs.status()


class _Log:
    """A run, and its contents as of the last reading."""

    def __init__(self, run: Run, globs: Sequence[str]) -> None:
        self.run, self._globs = run, globs
        self.contents = self._settled = Contents(globs)  # The second lacks the latest steps, which may yet change.
        self._files: Sizes = {}

    def read(self, files: Sizes, progress: Progress, follow: bool) -> None:
        if files == self._files and not self.run.failures:
            return
        while True:
            try:
                for step, points in self.run.read(files, progress):
                    self._settled.add(step, points, self.run.kinds)
                break
            except OutOfOrder:
                self._settled = Contents(self._globs)
        self.contents = copy.deepcopy(self._settled) if follow else self._settled
        for step, points in self.run.window():
            self.contents.add(step, points, self.run.kinds)
        self.contents.wall_time, self.contents.story, self._files = self.run.wall_time, self.run.story, files

    def damage(self) -> list[str]:
        in_cards = [f"{self.run.name}: {self.run.story.damage}"] if self.run.story.damage else []
        return [*self.run.damage.values(), *in_cards]

    def verdict(self) -> Verdict:
        return verdict_of(self.contents, is_whole=not self.run.damage and not self.run.failures)

    def only_holds(self, others: Iterable["_Log"]) -> bool:
        """Whether it is no run of its own. A writer that is given only `add_scalars` leaves such a folder."""
        if self.contents.step is not None or self.damage() or self.run.failures or self.contents.anomalies():
            return False
        return any(other.run.name.startswith(self.run.name + "/") for other in others)


class Runs:
    """All runs at the locations. One that cannot be read costs only itself."""

    def __init__(self, locations: Sequence[str], globs: Sequence[str] = (), follow: bool = False) -> None:
        self.by_name: dict[str, _Log] = {}
        self._follow = follow
        self._places, self._globs = _places_at(locations), globs
        self._failures: list[str] = []
        self._said: set[str] = set()

    def read(self) -> None:
        earlier, logs, self._failures = self.by_name, dict[str, _Log](), []
        with Progress() as progress:
            for place in self._places:
                try:
                    found = place.runs()
                except InputError as error:
                    self._failures.append(str(error))
                    # A listing may fail for a moment, and what was read need not be read again.
                    logs |= {name: log for name, log in earlier.items() if log.run.place is place}
                    continue
                self._failures += place.unread
                for name, files in found.items():
                    if name not in logs:
                        log = logs[name] = earlier.get(name) or _Log(Run(name, place), self._globs)
                        log.read(files, progress, self._follow)
                        self._failures += log.run.failures
        self.by_name = {name: log for name, log in logs.items() if log.run.is_log and not log.only_holds(logs.values())}

    def page(self) -> str:
        logs = dict(zip(self._short_names(), self.by_name.values(), strict=True))
        runs = {name: log.contents for name, log in logs.items()}
        verdicts = {name: log.verdict() for name, log in logs.items()}
        return page(runs, verdicts, self._globs, shutil.get_terminal_size().columns)

    def status(self) -> int:
        """The exit status. What was not read is named, once."""
        damage = [note for log in self.by_name.values() for note in log.damage()]
        unsaid = [problem for problem in dict.fromkeys(damage + self._failures) if problem not in self._said]
        self._said.update(unsaid)
        complain_below_results(unsaid)
        if self._failures:
            return COULD_NOT_RUN
        return max((log.verdict().status for log in self.by_name.values()), default=FINE)

    def _short_names(self) -> list[str]:
        names = list(self.by_name)
        if len(names) == 1:
            return names
        shared = posixpath.commonprefix([posixpath.dirname(name) + "/" for name in names])
        return [name[shared.rfind("/") + 1 :] for name in names]


def _places_at(locations: Sequence[str]) -> list[Place]:
    """Two URLs may differ only in their secrets, which a name lacks. The later one then gets a number."""
    places: dict[str, Place] = {}
    for location in {location.rstrip("/"): location for location in locations}.values():
        place = Place(location)
        if place.name in places:
            place.name += f" ({len(places) + 1})"
        places[place.name] = place
    return list(places.values())


def _first_screen(text: str) -> str:
    lines, room = text.split("\n"), max(shutil.get_terminal_size().lines - 2, 1)
    if len(lines) <= room + 1:
        return text
    return "\n".join([*lines[:room], f"({len(lines) - room:,} more lines: choose with --tags)"])
