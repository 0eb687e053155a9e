"""The list of anomalies as a card of text, which is also how a log stores them."""

import html
import json
import re
import urllib.parse
from collections.abc import Sequence
from typing import NamedTuple

from .._base.display import printable
from .findings import SPIKE, STRAGGLER, Anomaly, Finding, on_rank

ANOMALIES = "_overview/anomalies"
_STORED = re.compile(rb"^<!-- lbsummary 1 (.*) -->\Z", re.MULTILINE)  # The number is the version of the format.
_MARK = b"<!-- lbsummary "
_OUT_OF_COMMENTS = {ord(sign): f"\\u{ord(sign):04x}" for sign in "<>&"}
_MARKUP = re.compile(r"[][\\`*_]")
_FURTHER_CHARTS = {SPIKE: "|vitals/|_overview/spikes", STRAGGLER: "|_overview/ranks/"}


class Stored(NamedTuple):
    """The list in a card. Its `author` tells one process's lists from those of a run that resumed in its folder."""

    author: str
    anomalies: list[Anomaly]
    is_checked: bool  # Whether the overview's rules were applied, and not only those of every Summary.


class DamagedCard(Exception):
    """A card holds a list that cannot be read."""


def card_of(findings: Sequence[Finding], inherited: Sequence[Anomaly], author: str, is_checked: bool) -> bytes:
    """The Markdown for TensorBoard. A comment at its end holds the findings as JSON, for `lbsummary show`.

    `inherited` are those that stand from the runs before, whose own cards store them.
    """
    lines = [_line_of(anomaly, f"^{re.escape(anomaly.name)}(/|$)") for anomaly in inherited]
    lines += [_line_of(found.anomaly, _charts_of(found)) for found in findings]
    fields: dict[str, object] = {"author": author, "anomalies": [found.anomaly for found in findings]}
    if not is_checked:
        fields["checked"] = False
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
    evidence = _MARKUP.sub(r"\\\g<0>", html.escape(printable(anomaly.evidence), quote=False))
    return f"{lead} {link}: {evidence}"


def _as_code(text: str) -> str:
    text = printable(text)
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{ticks} {text} {ticks}"


def _charts_of(found: Finding) -> str:
    """A regular expression for the tags of a finding's layer."""
    tensor = found.tensor
    if tensor.is_of_a_layer and tensor.layer:
        own = f"^{re.escape(tensor.prefix)}[a-z_]+/{re.escape(tensor.layer)}[./]"
    else:
        own = f"^{re.escape(found.tag)}(/|$)"
    return own + _FURTHER_CHARTS.get(found.kind, "")
