"""The opening of the log on rank 0, whose outcome the other ranks are told."""

import re
from typing import TYPE_CHECKING, Any

from .._base.display import printable
from .._base.notices import Notices
from .._flushing import Publisher
from .arguments import SuffixedFolder, folder_of

if TYPE_CHECKING:
    from .._events import Writer

WRITING, NO_WRITER, FAILED = "writing", "no writer", "failed"
BY_CLOCK, BY_CALL = "by the clock", "by flush()"  # A rank's mode. Any other text says why it cannot use the clock.
_URL_IN_A_PATH = re.compile(r"(s3a?|gc?s|hdfs|https?|az|abfss?|memory):/(?!/)")


def import_writer() -> "type[Writer] | str":
    """The writer, or why there is none and what to do about it."""
    try:
        from .._events import Writer
    except Exception as error:  # A protobuf conflict raises TypeError, or an error of protobuf's own.
        cause = str(error).strip().partition("\n")[0]
        return (
            f"tensorboardX or what it needs cannot be imported ({type(error).__name__}: {cause}). "
            "Run `pip install --upgrade tensorboardX protobuf pillow google-crc32c`"
        )
    return Writer


def open_log(
    publisher: Publisher, logdir: Any, resume_step: int | None, append: bool, notices: Notices
) -> tuple[str, str]:
    """Gives the publisher its writer. Returns the verdict, with the folder or, for FAILED, the cause."""
    modes = publisher.modes
    if obstacles := modes - {BY_CALL, BY_CLOCK}:
        return FAILED, f"flush_secs= is not possible: {min(obstacles)}"
    if len(modes) > 1:
        return FAILED, "flush_secs= must be given on every rank, or on none"
    try:
        folder = folder_of(logdir)
        if _URL_IN_A_PATH.match(folder):
            return (
                FAILED,
                f"logdir '{printable(folder)}' is a URL that has lost a slash: pass it as a string, not a Path",
            )
        writer_type = import_writer()
        if isinstance(writer_type, str):
            notices.warn(f"nothing is logged: {writer_type}")
            return NO_WRITER, folder
        suffix = logdir.file_suffix if isinstance(logdir, SuffixedFolder) else ""
        publisher.writer = writer_type(folder, resume_step, notices, BY_CLOCK in modes, append, suffix)
    except (OSError, TypeError, ValueError) as error:
        return FAILED, f"rank 0 cannot create a log in '{printable(str(logdir))}': {error}"
    return WRITING, folder
