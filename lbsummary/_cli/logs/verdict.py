"""What `show` says of a run before anything else, and the exit status that goes with it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._base.display import counted
from ..._flushing.endings import CRASH, HANG
from ..._overview import Anomaly
from ..._overview.story import Story
from ..terminal import COULD_NOT_RUN, FINE, FOUND
from .contents import Contents

_MOST_WARNINGS = 10


class Verdict(NamedTuple):
    """The judgement of one run."""

    status: int
    anomalies: Sequence[Anomaly]
    sentences: Sequence[str]  # They follow the anomalies.


def verdict_of(contents: Contents, is_whole: bool) -> Verdict:
    """`is_whole` says that all the run's files could be read to their ends."""
    story = contents.story
    is_whole = is_whole and not story.damage
    ending = _how_it_ended(story) if is_whole else []
    more = [*ending, *(f"Warning: {'; '.join(text.splitlines())}" for text in list(story.warnings)[:_MOST_WARNINGS])]
    if len(story.warnings) > _MOST_WARNINGS:
        more.append(f"And {counted(len(story.warnings) - _MOST_WARNINGS, 'more warning')}.")
    if anomalies := contents.anomalies():
        return Verdict(FOUND, anomalies, more if is_whole else ["The log is damaged, so there may be more.", *more])
    if not is_whole:
        return Verdict(
            COULD_NOT_RUN, [], ["No verdict: the log is damaged, and what can be read shows no anomaly.", *more]
        )
    if contents.step is None:
        return Verdict(COULD_NOT_RUN, [], ["No verdict: the run has no points.", *more])
    return Verdict(FINE, [], [f"No anomalies. {_what_was_checked(contents)}", *more])


def _how_it_ended(story: Story) -> list[str]:
    """Nothing for a log that does not say, as other writers' do not."""
    kinds = {incident.kind for incident in story.last_incidents}
    if CRASH in kinds:
        return ["The run has crashed."]
    if HANG in kinds:
        return (
            ["The run has hung."] if story.is_ended else ["The run has not ended: it hangs, or was killed as it hung."]
        )
    if story.is_ended is None:
        return []
    return [
        "The run has ended in good order."
        if story.is_ended
        else "The run has not ended: it is still going, or was killed."
    ]


def _what_was_checked(contents: Contents) -> str:
    checked = contents.checked()
    checks = []
    if checked.scalars:  # A histogram holds only the finite elements.
        checks.append(f"{counted(checked.scalars, 'scalar')} for NaN and Inf")
    if checked.losses:
        checks.append(f"{counted(checked.losses, 'loss curve')} for spikes")
    if checked.tensors:
        checks.append(f"the size of {counted(checked.tensors, 'tensor')}")
    if not checks:
        return "The run has no numbers to check."
    return f"Checked at {counted(checked.steps, 'step')}: {', '.join(checks)}."
