"""Sets of ranks as runs of consecutive ones, which stay small in a large job."""

from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # Each is a first and a last rank. They ascend.


def ranges_of(ranks: Iterable[int]) -> Ranges:
    return joined(((rank, rank),) for rank in ranks)


def joined(parts: Iterable[Ranges]) -> Ranges:
    firsts: list[int] = []
    lasts: list[int] = []
    for first, last in sorted(run for part in parts for run in part):
        if lasts and first <= lasts[-1] + 1:
            lasts[-1] = max(last, lasts[-1])
        else:
            firsts.append(first)
            lasts.append(last)
    return tuple(zip(firsts, lasts, strict=True))


def ranks_in(ranges: Ranges) -> list[int]:
    return [rank for first, last in ranges for rank in range(first, last + 1)]


def count_of(ranges: Ranges) -> int:
    return sum(last - first + 1 for first, last in ranges)


def name_ranges(ranges: Ranges, most: int = 6) -> str:
    """Such as 'rank 2', or 'ranks 0-1 and 3-63'."""
    words = [str(first) if first == last else f"{first}-{last}" for first, last in ranges[:most]]
    if len(ranges) > most:
        words.append(f"{count_of(ranges[most:]):,} more")
    listed = words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
    return f"rank {listed}" if count_of(ranges) == 1 else f"ranks {listed}"
