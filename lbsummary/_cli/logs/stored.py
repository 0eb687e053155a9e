"""Reads the list of anomalies that a log stores, which may be damaged or made up."""

from ..._overview import Anomaly
from ..._overview.findings import stored_in

_MARK = b"<!-- lbsummary "


class DamagedCard(Exception):
    """A card holds a list that cannot be read."""


def anomalies_in(card: bytes) -> tuple[str, list[Anomaly]] | None:
    """The author and the list. None for a card that is only text."""
    try:
        stored = stored_in(card)
    except (OverflowError, RecursionError):
        raise DamagedCard from None
    if stored is None:
        if _MARK in card.rpartition(b"\n")[2]:
            raise DamagedCard
        return None
    if not all(-(2**63) <= number < 2**63 for anomaly in stored[1] for number in (anomaly.step, anomaly.rank or 0)):
        raise DamagedCard
    return stored
