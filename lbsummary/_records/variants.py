"""The different values that ranks hold of what should be one, in a form whose size does not grow with the ranks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

_MOST_VARIANTS = 4


class Variant(NamedTuple):
    """One of the values, and who holds it."""

    value: Any
    rank: int  # The lowest that does.
    holders: int  # How many do.


def merged_variants(variants: Iterable[Variant], agree: Callable[[Any, Any], bool]) -> tuple[Variant, ...]:
    """Those that agree become one. The lowest rank's comes first, and of very many the most common are kept."""
    distinct: list[Variant] = []
    for variant in sorted(variants, key=lambda one: one.rank):
        place = next((n for n, known in enumerate(distinct) if agree(known.value, variant.value)), None)
        if place is None:
            distinct.append(variant)
        else:
            distinct[place] = distinct[place]._replace(holders=distinct[place].holders + variant.holders)
    first, *others = distinct
    others.sort(key=lambda one: -one.holders)
    return (first, *others[: _MOST_VARIANTS - 1])


def odd_and_usual(variants: Sequence[Variant]) -> tuple[Variant, Variant]:
    """Of two or more, the rarest and the most common. In a tie the lowest rank's counts as the usual one."""
    usual = max(variants, key=lambda one: (one.holders, -one.rank))
    odd = min((one for one in variants if one is not usual), key=lambda one: (one.holders, one.rank))
    return odd, usual
