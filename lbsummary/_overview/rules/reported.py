"""The mistakes that a rank sees by itself. Their rules are in `torch/_checks`."""

from ..._records.mistakes import Mistake
from ..findings import DETACHED, Finding
from ..tags import tensor_of
from .base import Rule, Run


class Reports(Rule):
    """A model has one line for each kind of mistake, and for each layer that is detached."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._findings: dict[tuple[str, str, str], Finding] = {}

    def on_mistake(self, prefix: str, mistake: Mistake, rank: int | None) -> None:
        key = prefix, mistake.kind, mistake.name if mistake.kind == DETACHED else ""
        known = self._findings.get(key)
        if not mistake.stands:
            self.ledger.withdraw(self._findings.pop(key, None))
        elif known is None:
            tensor = tensor_of(prefix + mistake.name, prefix)
            finding = Finding(mistake.since, mistake.kind, tensor, mistake.evidence, rank, is_exact=True)
            self._findings[key] = self.ledger.add(finding)
        elif known.rank not in (None, rank):
            self._findings[key] = self.ledger.amend(known, rank=None)
