"""A SummaryWriter whose ranks meet only for the stages of a trainer."""

import dataclasses
from typing import Any

from .._base.errors import NonFiniteError, SummaryError
from .._base.notices import warn_now
from .._dropin import SummaryWriter
from .._summary import recorder_of


class StageWriter(SummaryWriter):
    """A writer of all ranks during a stage. Between stages any rank may call it alone, so only rank 0's writes."""

    _joined = False

    def _open(self, _comm: Any) -> None:
        """Ranks construct it whenever they first need it, so they cannot meet here."""

    def _place(self, rank: int) -> None:
        if not self._joined:
            self._handle.rank = rank

    def _join(self, ranks: int, purge_step: int | None) -> None:
        """All ranks call this, at the start of a stage."""
        handle = self._handle
        if ranks > 1 or purge_step is not None:
            self._leave()
            handle.settings = dataclasses.replace(handle.settings, purge_step=purge_step)
            handle.open("world" if ranks > 1 else "self")
        self._joined = True
        if (recorder := recorder_of(handle.summary())) is not None:
            recorder.keep_notes()

    def _hurry(self) -> None:
        """A job that resumes from a checkpoint does not log the steps before it again, so those are written now."""
        if (recorder := recorder_of(self._handle.summary())) is not None:
            recorder.hurry()

    def _leave(self, error: BaseException | None = None) -> None:
        """With an `error`, this takes seconds at most, and raises nothing that would hide it."""
        try:
            self._handle.close(error)
        except NonFiniteError:
            raise
        except SummaryError as failure:  # The script may not have saved its model yet.
            warn_now(f"the log may be incomplete: {failure}")
        finally:
            self._joined, self._handle.is_single = False, True
