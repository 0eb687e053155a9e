"""What `show` says of a run before anything else, and the exit status that goes with it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._base.display import counted
from ..._overview import Anomaly
from ..terminal import COULD_NOT_RUN, FINE, FOUND
from .contents import Contents


class Verdict(NamedTuple):
    """The judgement of one run."""

    status: int
    anomalies: Sequence[Anomaly]
    sentences: Sequence[str]  # They follow the anomalies.


def verdict_of(contents: Contents, is_whole: bool) -> Verdict:
    """`is_whole` says that all the run's files could be read to their ends."""
    is_whole = is_whole and not contents.damage
    if anomalies := contents.anomalies():
        return Verdict(FOUND, anomalies, [] if is_whole else ["The log is damaged, so there may be more."])
    if not is_whole:
        return Verdict(COULD_NOT_RUN, [], ["No verdict: the log is damaged, and what can be read shows no anomaly."])
    if contents.step is None:
        return Verdict(COULD_NOT_RUN, [], ["No verdict: the run has no points."])
    return Verdict(FINE, [], [f"No anomalies. {_what_was_checked(contents)}"])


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
