"""What the rules find, and how a list of findings is stored in a log."""

from __future__ import annotations

import json
import math
import re
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._base.display import printable
from .tags import GRADIENT_NORM, LOSS, Tensor

DEAD, VANISHING, EXPLODING, NONFINITE = "dead", "vanishing", "exploding", "nonfinite"
SPIKE, STUCK, STRAGGLER = "spike", "stuck", "straggler"
MOST_FINDINGS = 100  # Of each kind, from one family or one model's vital signs.
ANOMALIES = "_overview/anomalies"
_STORED = re.compile(rb"^<!-- lbsummary 1 (.*) -->\Z", re.MULTILINE)  # The number is the version of the format.
_OUT_OF_COMMENTS = {ord(sign): f"\\u{ord(sign):04x}" for sign in "<>&"}


class _Fields(NamedTuple):
    step: int
    name: str
    kind: str


class Anomaly(_Fields):
    """Where and when something went wrong, not where it spread to. It unpacks and compares as `(step, name, kind)`.

    Attributes:
        step: The first step that shows it.
        name: The tag of the tensor or series, such as "activations/blocks.7.relu".
        kind: "spike", "exploding", "vanishing", "dead", "stuck", "straggler" or "nonfinite".
        rank: None unless one rank stands out.
        evidence: A short sentence with the numbers.
    """

    rank: int | None = None
    evidence: str = ""

    def __new__(cls, step: int, name: str, kind: str, rank: int | None = None, evidence: str = "") -> Anomaly:
        anomaly = super().__new__(cls, step, name, kind)
        anomaly.rank, anomaly.evidence = rank, evidence
        return anomaly

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + (")" if self.rank is None else f", rank={self.rank})")


@dataclass(frozen=True)
class Finding:
    """An anomaly, with what it takes to tell a cause from its effects."""

    step: int
    kind: str
    tag: str
    text: str  # The evidence. It holds none of the user's text.
    tensor: Tensor | None = None  # None for a tag that is not a tensor's.
    rank: int | None = None
    others: int = 0  # Tensors that went the same way with it, or soon after.
    sudden: bool = True  # Whether it happened between two records.
    lasts: bool = False  # Whether the tensor's next record shows it too.
    has_inf: bool = False

    @property
    def is_of_a_model(self) -> bool:
        """Whether it is in a layer or in a watcher's vital signs."""
        return self.tensor.is_of_a_layer if self.tensor else self.tag.endswith((LOSS, GRADIENT_NORM))

    @property
    def anomaly(self) -> Anomaly:
        more = f", and {self.others:,} more" if self.others else ""
        return Anomaly(self.step, self.tag, self.kind, self.rank, self.text + more)


def figure(number: float) -> str:
    """A number for a sentence, to two or three digits."""
    if 100 <= abs(number) < 1e6:
        return f"{float(f'{number:.3g}'):,.0f}"
    return f"{number:.3g}" if 10 <= abs(number) < 100 or not math.isfinite(number) else f"{number:.2g}"


def times(decades: float) -> str:
    return figure(float(f"{10 ** min(abs(decades), 300):.2g}"))


def on_rank(rank: int | None) -> str:
    return "" if rank is None else f" on rank {rank}"


def card_of(findings: Sequence[Finding], author: str) -> bytes:
    """The Markdown for TensorBoard. A comment at its end holds the same list as JSON, for `lbsummary show`.

    `author` tells the lists of one process from those of a run that was resumed in the same folder.
    """
    lines = []
    for found in findings:
        anomaly, name = found.anomaly, printable(found.tag)
        ticks = "`" * (max(map(len, re.findall("`+", name)), default=0) + 1)
        link = f"[{ticks} {name} {ticks}](?tagFilter={urllib.parse.quote(_charts_of(found), safe='')}#timeseries)"
        lines.append(f"- **step {found.step}, {found.kind}{on_rank(found.rank)}:** {link}: {anomaly.evidence}")
    rows = [[*anomaly, anomaly.rank, anomaly.evidence] for anomaly in (found.anomaly for found in findings)]
    stored = json.dumps({"author": author, "anomalies": rows}).translate(_OUT_OF_COMMENTS).replace("--", "-\\u002d")
    return "{}\n\n<!-- lbsummary 1 {} -->".format("\n".join(lines) or "No anomalies.", stored).encode()


def stored_in(card: bytes) -> tuple[str, list[Anomaly]] | None:
    """The author and the list of a card. None for any other text."""
    if (match := _STORED.search(card)) is None:
        return None
    try:
        stored = json.loads(match[1])
        return str(stored["author"]), [
            Anomaly(int(step), str(name), str(kind), None if rank is None else int(rank), str(evidence))
            for step, name, kind, rank, evidence in stored["anomalies"]
        ]
    except (ValueError, TypeError, KeyError):
        return None


def _charts_of(found: Finding) -> str:
    """A regular expression for the tags of a finding's layer."""
    if (tensor := found.tensor) is not None and tensor.is_of_a_layer and tensor.layer:
        own = f"^{re.escape(tensor.prefix)}[a-z_]+/{re.escape(tensor.layer)}[./]"
    else:
        own = f"^{re.escape(found.tag)}(/|$)"
    return own + {SPIKE: "|vitals/|_overview/spikes", STRAGGLER: "|_overview/ranks/"}.get(found.kind, "")
