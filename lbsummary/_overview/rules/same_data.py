"""Same data: data-parallel ranks train on one batch."""

from dataclasses import dataclass, field

from ..._base.errors import name_ranks
from .. import thresholds as limits
from ..findings import SAME_DATA, Finding
from ..signs import SignHistory
from ..tags import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENT_NORM, LOSS
from .base import Rule, Run

_ADVICE = "Give each rank its own part of the data, or its own seed"


@dataclass
class _Streak:
    """Steps in a row in which some ranks had one batch."""

    since: int
    length: int = 0
    checksums: set[int] = field(default_factory=set)
    outputs_differ: bool = False


class SameData(Rule):
    """For 8 steps in a row, ranks that hold the same weights have given the model the same inputs.

    The targets may be what differs: then the outputs are equal, and their gradients are not. And an input that never
    changes is no batch, if the model draws its own.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._streaks: dict[str, _Streak] = {}  # By prefix.
        self._reported: set[str] = set()  # Prefixes.

    def on_signs(self, history: SignHistory) -> None:
        signs = history.now
        if not signs.batches or history.prefix in self._reported:
            return
        shared = {checksum: ranks for checksum, ranks in signs.batches.items() if len(ranks) > 1}
        if not shared or _only_targets_differ(history):
            self._streaks.pop(history.prefix, None)
            return
        streak = self._streaks.setdefault(history.prefix, _Streak(signs.step))
        streak.length += 1
        streak.outputs_differ |= history.ranks_differ(ACTIVATIONS)
        is_constant = streak.checksums >= shared.keys() and len(streak.checksums) == len(shared)
        if len(streak.checksums) <= len(shared):
            streak.checksums |= shared.keys()
        if streak.length >= limits.SAME_DATA_STEPS and not (is_constant and streak.outputs_differ):
            self._reported.add(history.prefix)
            ranks = min(shared.values())
            who = "all ranks" if len(signs.batches) == 1 and len(ranks) > 2 else name_ranks(ranks)
            text = f"{who} have had the same batch for {streak.length} steps. {_ADVICE}"
            subject = history.subject_of(LOSS if LOSS in history.pasts else GRADIENT_NORM)
            self.ledger.add(Finding(streak.since, SAME_DATA, subject, text, is_exact=True))


def _only_targets_differ(history: SignHistory) -> bool:
    later_signs_differ = history.ranks_differ(LOSS) or history.ranks_differ(ACTIVATION_GRADIENTS)
    return later_signs_differ and not history.ranks_differ(ACTIVATIONS)
