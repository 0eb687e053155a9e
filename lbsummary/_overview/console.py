"""Prints the anomalies on standard error as they are found."""

import contextlib
import sys
from collections.abc import Sequence

from .._base.display import printable
from .findings import Anomaly, Finding, sentence_of


class Console:
    """Each anomaly is printed once, even if later steps add to its evidence or name its origin more exactly."""

    def __init__(self) -> None:
        self._said: dict[tuple[int, str, str], Anomaly] = {}  # By step, kind and name.
        self._seen: Sequence[Finding] = ()

    def tell(self, findings: Sequence[Finding], last: bool) -> None:
        """What is provisional waits until it is sure, or until the run ends."""
        if findings is self._seen and not last:
            return
        self._seen = findings
        standing = {(found.step, found.kind, found.tag): found for found in findings}
        gone = [key for key in self._said if key not in standing]
        refined = {(step, kind) for step, kind, _ in gone}
        has_news = False
        for key, found in standing.items():
            if key not in self._said and (last or not found.is_provisional):
                self._said[key], has_news = found.anomaly, True
                if (found.step, found.kind) not in refined:
                    _say(f"step {found.step}  {found.kind}  {sentence_of(found.anomaly)}")
        for key in gone:
            anomaly = self._said.pop(key)
            if not has_news:  # Otherwise the new line has taken its place.
                _say(f"withdrawn after later steps: {anomaly.kind} at step {anomaly.step}")

    def sum_up(self, anomalies: Sequence[Anomaly], folder: str) -> None:
        first, count = anomalies[0], len(anomalies)
        standing = "1 anomaly stands," if count == 1 else f"{count:,} anomalies stand. The first is"
        _say(f"{standing} from step {first.step}. See `lbsummary show {folder}`")


def _say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # The program may have closed standard error.
        sys.stderr.write(f"lbsummary: {printable(line)}\n")
        sys.stderr.flush()
