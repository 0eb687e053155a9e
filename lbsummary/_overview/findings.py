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
_MARK = b"<!-- lbsummary "
_OUT_OF_COMMENTS = {ord(sign): f"\\u{ord(sign):04x}" for sign in "<>&"}


class _Fields(NamedTuple):
    step: int
    name: str
    kind: str


class Anomaly(_Fields):
    """Where and when something went wrong, not where it spread to. It unpacks and compares as `(step, name, kind)`.

    Attributes:
        step: The first step that shows it.
        name: The tag of the tensor or series, such as "activations/blocks.7.relu". It is empty for a crash or a hang.
        kind: "spike", "exploding", "vanishing", "dead", "stuck", "straggler", "nonfinite", "crash" or "hang".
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
    text: str  # The evidence. Only that of a crash or a hang holds the user's text.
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


class Stored(NamedTuple):
    """The list in a card. Its `author` tells one process's lists from those of a run that resumed in its folder."""

    author: str
    anomalies: list[Anomaly]
    is_checked: bool  # Whether the rules were applied. Otherwise it lists only crashes and hangs.


class DamagedCard(Exception):
    """A card holds a list that cannot be read."""


def card_of(findings: Sequence[Finding], inherited: Sequence[Anomaly], author: str, is_checked: bool) -> bytes:
    """The Markdown for TensorBoard. A comment at its end holds the findings as JSON, for `lbsummary show`.

    `inherited` are those that stand from the runs before, whose own cards store them.
    """
    lines = [_line_of(anomaly, f"^{re.escape(anomaly.name)}(/|$)") for anomaly in inherited]
    lines += [_line_of(found.anomaly, _charts_of(found)) for found in findings]
    rows = [[*anomaly, anomaly.rank, anomaly.evidence] for anomaly in (found.anomaly for found in findings)]
    fields = {"author": author, "anomalies": rows} | ({} if is_checked else {"checked": False})
    stored = json.dumps(fields).translate(_OUT_OF_COMMENTS).replace("--", "-\\u002d")
    return "{}\n\n<!-- lbsummary 1 {} -->".format("\n".join(lines) or "No anomalies.", stored).encode()


def stored_in(card: bytes) -> Stored | None:
    """None for a card that is only text. The card may be damaged or made up."""
    if _MARK not in card.rpartition(b"\n")[2]:
        return None
    try:
        fields = json.loads(match[1] if (match := _STORED.search(card)) else b"")
        anomalies = [
            Anomaly(int(step), str(name), str(kind), None if rank is None else int(rank), str(evidence))
            for step, name, kind, rank, evidence in fields["anomalies"]
        ]
        stored = Stored(str(fields["author"]), anomalies, bool(fields.get("checked", True)))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise DamagedCard from None
    if not all(-(2**63) <= number < 2**63 for anomaly in anomalies for number in (anomaly.step, anomaly.rank or 0)):
        raise DamagedCard
    return stored


def _line_of(anomaly: Anomaly, charts: str) -> str:
    lead = f"- **step {anomaly.step}, {re.sub('[^a-z_]', '', anomaly.kind)}{on_rank(anomaly.rank)}:**"
    if not anomaly.name:  # The evidence quotes the program.
        return f"{lead} {_as_code(anomaly.evidence)}"
    link = f"[{_as_code(anomaly.name)}](?tagFilter={urllib.parse.quote(charts, safe='')}#timeseries)"
    return f"{lead} {link}: {re.sub(r'[][<>`*_&]', '', printable(anomaly.evidence))}"


def _as_code(text: str) -> str:
    text = printable(text)
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{ticks} {text} {ticks}"


def _charts_of(found: Finding) -> str:
    """A regular expression for the tags of a finding's layer."""
    if (tensor := found.tensor) is not None and tensor.is_of_a_layer and tensor.layer:
        own = f"^{re.escape(tensor.prefix)}[a-z_]+/{re.escape(tensor.layer)}[./]"
    else:
        own = f"^{re.escape(found.tag)}(/|$)"
    return own + {SPIKE: "|vitals/|_overview/spikes", STRAGGLER: "|_overview/ranks/"}.get(found.kind, "")
