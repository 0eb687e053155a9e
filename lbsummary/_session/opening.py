"""The opening of the log on rank 0, whose outcome the other ranks are told."""

import re
from typing import TYPE_CHECKING, Any

from .._base.display import printable
from .._base.notices import Notices
from .._base.urls import is_url, public_location, without_secrets
from .._flushing import Publisher
from .._overview.story import Story
from .arguments import SuffixedFolder, folder_of

if TYPE_CHECKING:
    from .._events import Writer

WRITING, NO_WRITER, FAILED = "writing", "no writer", "failed"
WAITS, DOES_NOT_WAIT = (
    "flush() waits",
    "flush() does not wait",
)  # A rank's mode. Any other text says why it has no clock.
BUCKET_SECS = 120.0  # Between the clock's writes, where each is an upload or a new file.
_URL_IN_A_PATH = re.compile(r"(\w+::)*(s3a?|gc?s|(web)?hdfs|https?|s?ftp|ssh|smb|az|abfss?|memory):/(?!/)")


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
    publisher: Publisher, logdir: Any, resume_step: int | None, append: bool, story: Story, notices: Notices
) -> tuple[str, str]:
    """Gives the publisher its writer. Returns the verdict, with the folder or, for FAILED, the cause.

    All ranks are told this, so it holds no secret of a URL.
    """
    modes = publisher.modes
    if DOES_NOT_WAIT in modes and (obstacles := modes - {WAITS, DOES_NOT_WAIT}):
        return FAILED, f"flush_secs= is not possible: {min(obstacles)}"
    if modes >= {WAITS, DOES_NOT_WAIT}:
        return FAILED, "flush_secs= must be given on every rank, or on none"
    try:
        folder = folder_of(logdir)
    except TypeError as error:
        return FAILED, f"rank 0 cannot create a log: {error}"
    shown = public_location(folder)
    if _URL_IN_A_PATH.match(folder) or (shown != folder and not is_url(folder)):
        return FAILED, f"logdir '{printable(shown)}' is a URL that has lost a slash: pass it as a string, not a Path"
    try:
        writer_type = import_writer()
        if isinstance(writer_type, str):
            notices.warn(f"nothing is logged: {writer_type}")
            return NO_WRITER, shown
        suffix = logdir.file_suffix if isinstance(logdir, SuffixedFolder) else ""
        publisher.writer = writer_type(folder, resume_step, notices, append, suffix, story.read)
        if (is_url(folder) or not append) and not publisher.commit_secs:
            publisher.commit_secs = BUCKET_SECS
    except (OSError, TypeError, ValueError) as error:
        return FAILED, f"rank 0 cannot create a log in '{printable(shown)}': {without_secrets(str(error))}"
    return WRITING, shown
