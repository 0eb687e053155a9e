"""Sets of ranks as runs of consecutive ones, which stay small in a large job."""

from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # Each is a first and a last rank. They ascend.


def ranges_of(ranks: Iterable[int]) -> Ranges:
    return joined(((rank, rank),) for rank in ranks)


def joined(parts: Iterable[Ranges]) -> Ranges:
    runs: list[tuple[int, int]] = []
    for first, last in sorted(run for part in parts for run in part):
        if runs and first <= runs[-1][1] + 1:
            runs[-1] = runs[-1][0], max(last, runs[-1][1])
        else:
            runs.append((first, last))
    return tuple(runs)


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
