"""Which of a job's processes a Summary spans, and what that means for an array that is spread over the job."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._backends import Shard, Spread, spreads_in

_GATHER = "Gather it first, on every rank, as with `full_tensor()` or `process_allgather(x, tiled=True)`"


@dataclass(frozen=True)
class Span:
    """The processes of one Summary."""

    rank: int = 0
    members: Sequence[int] = (0,)  # Each rank's number in the whole job.
    said_self: bool = False  # Whether the user passed comm="self", and so asks for this process's part alone.

    def check_whole(self, value: object) -> None:
        """Raises ValueError if the Summary's ranks together hold only a part of the value."""
        for spread in spreads_in(value):
            if self.said_self or self._covers_job(spread):
                continue
            if not _is_within(spread, self._members_in(spread)):
                raise ValueError(
                    "the array has shards on processes that this log does not span, so its numbers would be those of "
                    f'a part. {_GATHER}, or log from all ranks with comm="world", or pass comm="self" to log '
                    "this process's part"
                )

    def check_local(self, value: object) -> None:
        """The same for a call that writes one rank's value."""
        if len(self.members) == 1:
            self.check_whole(value)
        elif not all(_is_within(spread, {spread.process}) for spread in spreads_in(value)):
            raise ValueError(f"this call writes one rank's value, but the array is sharded. {_GATHER}")

    def counts(self, shard: Shard) -> bool:
        """Whether this rank counts a shard. Of the Summary's ranks that hold copies of it, exactly one does."""
        if len(self.members) == 1:
            is_empty = 0 in shard.shape
            return shard.owned or not is_empty
        spread = shard.spread
        if spread is None or self._covers_job(spread):
            return shard.owned
        holders = spread.holders().get(shard.position, set()) & self._members_in(spread)
        return spread.process == min(holders, default=None)

    def pieces_of(self, shard: Shard) -> int:
        """How many shards like this one the ranks must log for the array to be whole. 1 if nothing is to be checked."""
        if shard.spread is None or len(self.members) == 1 or not self.counts(shard):
            return 1
        return shard.spread.pieces()

    def _covers_job(self, spread: Spread) -> bool:
        return len(self.members) >= spread.processes

    def _members_in(self, spread: Spread) -> set[int]:
        if len(self.members) == 1:
            return {spread.process}
        if self.members[self.rank] != spread.process:
            raise ValueError(
                "MPI and the array's library number the processes differently, so it is unknown which shards this "
                "log spans. Initialise that library with MPI's ranks, or log from all ranks"
            )
        return set(self.members)


def _is_within(spread: Spread, processes: set[int]) -> bool:
    return all(holders & processes for holders in spread.holders().values())
