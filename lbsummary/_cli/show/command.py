"""Finds the runs, reads them and prints them, once or whenever they grow."""

import fnmatch
import posixpath
import shutil
import sys
from collections.abc import Sequence
from time import sleep

from ..terminal import COULD_NOT_RUN, FINE, FOUND, InputError, Progress, complain
from .layout import page
from .places import Place
from .run import Run

_PAUSE = 2.0
_CLEAR = "\x1b[H\x1b[2J"


def show(locations: Sequence[str], globs: Sequence[str], follow: bool) -> int:
    runs = _Runs(locations, globs)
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


class _Runs:
    """All runs at the locations. One that cannot be read costs only itself."""

    def __init__(self, locations: Sequence[str], globs: Sequence[str]) -> None:
        self.by_name: dict[str, Run] = {}
        self._places, self._globs = [Place(location) for location in dict.fromkeys(locations)], globs
        self._failures: list[str] = []
        self._said: set[str] = set()

    def read(self) -> None:
        earlier, runs, self._failures = self.by_name, dict[str, Run](), []
        with Progress() as progress:
            for place in self._places:
                try:
                    found = place.runs()
                except InputError as error:
                    self._failures.append(str(error))
                    # A listing may fail for a moment, and what was read need not be read again.
                    runs |= {name: run for name, run in earlier.items() if run.place is place}
                    continue
                for name, files in found.items():
                    if name not in runs:
                        run = runs[name] = earlier.get(name) or Run(name, place, self._is_wanted)
                        run.read(files, progress)
                        self._failures += run.failures
        self.by_name = {name: run for name, run in runs.items() if run.is_log}

    def page(self) -> str:
        runs = [run.contents for run in self.by_name.values()]
        return page(dict(zip(self._short_names(), runs, strict=True)), self._globs, shutil.get_terminal_size().columns)

    def status(self) -> int:
        """Also names what was not read, once."""
        sys.stdout.flush()
        for problem in [*(note for run in self.by_name.values() for note in run.damage.values()), *self._failures]:
            if problem not in self._said:
                self._said.add(problem)
                complain(problem)
        if self._failures:
            return COULD_NOT_RUN
        return FOUND if any(run.contents.findings() for run in self.by_name.values()) else FINE

    def _is_wanted(self, tag: str) -> bool:
        """A tensor's tag stands for all its statistics."""
        names = (tag, tag.rpartition("/")[0])
        return not self._globs or any(
            name == glob or fnmatch.fnmatchcase(name, glob) for glob in self._globs for name in names
        )

    def _short_names(self) -> list[str]:
        names = list(self.by_name)
        if len(names) == 1:
            return names
        shared = posixpath.commonprefix([posixpath.dirname(name) + "/" for name in names])
        return [name[shared.rfind("/") + 1 :] for name in names]


def _first_screen(text: str) -> str:
    lines, room = text.split("\n"), max(shutil.get_terminal_size().lines - 2, 1)
    if len(lines) <= room + 1:
        return text
    return "\n".join([*lines[:room], f"({len(lines) - room:,} more lines: choose with --tags)"])
