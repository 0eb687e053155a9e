"""What the rules find, and the ledger in which they keep it."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from . import thresholds as limits
from .tags import GRADIENT_NORM, LOSS, Tensor

DEAD, VANISHING, EXPLODING, NONFINITE = "dead", "vanishing", "exploding", "nonfinite"
SPIKE, STUCK, STRAGGLER = "spike", "stuck", "straggler"
DIVERGED, SAME_DATA, STALE_GRADIENTS = "diverged", "same_data", "stale_gradients"
EVAL_MODE, DETACHED, RESET = "eval_mode", "detached", "reset"


class Anomaly(NamedTuple):
    """Where and when something went wrong, not where it spread to.

    Attributes:
        step: The first step that shows it.
        name: The tag of the tensor or series, such as "activations/blocks.7.relu". It is empty for a crash or a hang.
        kind: "spike", "exploding", "vanishing", "dead", "stuck", "straggler" or "nonfinite"; "diverged", "same_data",
            "stale_gradients", "eval_mode", "detached" or "reset"; "crash" or "hang".
        rank: None unless one rank stands out.
        evidence: A short sentence with what was seen.
    """

    step: int
    name: str
    kind: str
    rank: int | None = None
    evidence: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """An anomaly, with what it takes to tell a cause from its effects."""

    step: int
    kind: str
    tensor: Tensor
    text: str  # The evidence.
    rank: int | None = None
    others: int = 0  # Tensors that went the same way with it, or soon after.
    sudden: bool = True  # Whether it happened between two records.
    lasts: bool = False  # Whether the tensor's next record shows it too.
    has_inf: bool = False
    is_exact: bool = False  # Whether a check without a threshold has found it.
    is_provisional: bool = False  # Whether the next steps may well show it to be harmless. Then it is not printed yet.
    unlisted: int = 0  # The later findings of its kind for which there was no room.

    @property
    def tag(self) -> str:
        return self.tensor.tag

    @property
    def is_of_a_model(self) -> bool:
        """Whether it is in a layer or in a watcher's vital signs."""
        return self.tensor.is_of_a_layer or self.tag.endswith((LOSS, GRADIENT_NORM))

    @property
    def anomaly(self) -> Anomaly:
        evidence = self.text
        if self.others:
            seen, stop, advice = evidence.partition(". ")
            evidence = f"{seen}, and {self.others:,} more{stop}{advice}"
        if self.unlisted:
            evidence += f". Later ones of this kind are not listed: {self.unlisted:,} so far"
        return Anomaly(self.step, self.tag, self.kind, self.rank, evidence)


class Expected(NamedTuple):
    """A glob from `ignore=`, and the prefix of the tags for which it was given."""

    prefix: str
    glob: str

    def covers(self, kind: str, tensor: Tensor) -> bool:
        tag = tensor.tag
        if not tag.startswith(self.prefix):
            return False
        names = [kind, tag, tag[len(self.prefix) :]]
        if tensor.is_of_a_layer:
            names += [tensor.name, tensor.layer]
        return any(name == self.glob or fnmatch.fnmatchcase(name, self.glob) for name in names if name)


class Ledger:
    """The findings that stand. Its `version` changes whenever they do."""

    def __init__(self) -> None:
        self.expected: tuple[Expected, ...] = ()  # Replaced, not changed, as another thread may add one.
        self.unlisted: Counter[str] = Counter()  # By kind.
        self.version = 0
        self.lap = 0  # That of the points which the rules are looking at.
        self._laps: dict[Finding, int] = {}
        self._counts: Counter[str] = Counter()
        self._states: dict[tuple[str, str], list[Finding]] = {}

    def __iter__(self) -> Iterator[Finding]:
        yield from self._laps
        for findings in self._states.values():
            yield from findings

    def __contains__(self, finding: Finding | None) -> bool:
        return finding in self._laps

    def is_expected(self, kind: str, tensor: Tensor) -> bool:
        return any(one.covers(kind, tensor) for one in self.expected)

    def add(self, finding: Finding) -> Finding:
        if self.is_expected(finding.kind, finding.tensor):
            return finding
        if self._counts[finding.kind] < limits.MOST_FINDINGS:
            self._laps[finding] = self.lap
            self._counts[finding.kind] += 1
        else:
            self.unlisted[finding.kind] += 1
        self.version += 1
        return finding

    def amend(self, finding: Finding, **changes: object) -> Finding:
        """Returns the finding that takes its place."""
        amended = dataclasses.replace(finding, **changes)  # type: ignore[arg-type]
        if finding in self._laps:
            self._laps[amended] = self._laps.pop(finding)
            self.version += 1
        return amended

    def withdraw(self, finding: Finding | None) -> None:
        if finding is not None and finding in self._laps:
            del self._laps[finding]
            self._counts[finding.kind] -= 1
            self.version += 1

    def rewind(self, step: int, is_replaced: Callable[[Finding], bool]) -> None:
        """The points from this step on are written again. Those of an earlier lap, such as an epoch, still count."""
        for finding, lap in list(self._laps.items()):
            if finding.step >= step and lap == self.lap and not finding.is_exact and is_replaced(finding):
                self.withdraw(finding)

    def set_state(self, kind: str, prefix: str, findings: Iterable[Finding]) -> None:
        """For a rule that says how a model stands now. What it no longer finds is no longer listed."""
        new = [finding for finding in findings if not self.is_expected(kind, finding.tensor)]
        old = self._states.get((kind, prefix), [])
        if [finding.anomaly for finding in new] != [finding.anomaly for finding in old]:
            self._states[kind, prefix] = new
            self.version += 1


def figure(number: float) -> str:
    """A number for a sentence, to two or three digits."""
    if 100 <= abs(number) < 1e6:
        return f"{float(f'{number:.3g}'):,.0f}"
    return f"{number:.3g}" if 10 <= abs(number) < 100 or not math.isfinite(number) else f"{number:.2g}"


def times(factor: float) -> str:
    return figure(float(f"{min(factor, 1e300):.2g}"))


def on_rank(rank: int | None) -> str:
    return "" if rank is None else f" on rank {rank}"


def sentence_of(anomaly: Anomaly) -> str:
    """All of an anomaly but its step and kind."""
    subject = f"{anomaly.name}{on_rank(anomaly.rank)}".lstrip()
    return f"{subject}: {anomaly.evidence}" if subject else anomaly.evidence
