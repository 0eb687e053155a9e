"""The transport of a large torch.distributed job, whose store could not carry all ranks' records.

A parent invites each child through the store, and from then on the two use a link of their own. The store remains the
way between any other two ranks, and whenever a link is down. So each pair's messages are numbered, and the receiver
puts them in order and drops those that have come both ways.
"""

import marshal
import struct
from collections import Counter, deque
from collections.abc import Collection
from typing import Any

from .links import Invitation, Links
from .store import StoreTransport

_NUMBER = struct.Struct("<q")
_INVITATION, _REFUSAL, _COMPLAINT = -1, -2, -3  # In place of a number.


class LinkedTransport(StoreTransport):
    """The transport over torch.distributed, with links along the tree."""

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self._links = Links(self, self._sending.server_address)
        self._children: Collection[int] = ()
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._early: dict[tuple[int, int], bytes] = {}  # By sender and number.
        self._in_order: deque[tuple[int, bytes]] = deque()

    def link_to(self, children: Collection[int]) -> None:
        self._children = children
        self._links.link_to(children)

    def send(self, rank: int, message: bytes) -> None:
        self._links.send(rank, _NUMBER.pack(self._sent[rank]) + message)
        self._sent[rank] += 1

    def receive(self) -> tuple[int, bytes] | None:
        while not self._in_order and (arrival := super().receive()) is not None:
            sender, data = arrival
            self._sort(sender, _NUMBER.unpack_from(data)[0], data[_NUMBER.size :])
        return self._in_order.popleft() if self._in_order else None

    def busy(self, receiver: int | None = None) -> bool:
        return self._links.busy(receiver) or super().busy(receiver)

    def close(self, tidy: bool) -> None:
        self._links.close()
        super().close(tidy)

    def arrived(self, sender: int, message: bytes) -> None:
        self._inbox.append((sender, message))
        self._wake()

    def detour(self, rank: int, message: bytes) -> None:
        super().send(rank, message)

    def invite(self, rank: int, invitation: Invitation) -> None:
        self.detour(rank, _NUMBER.pack(_INVITATION) + marshal.dumps(tuple(invitation)))

    def decline(self, parent: int, problem: str) -> None:
        """It is for the parent to complain, as nothing is amiss if that has only left meanwhile."""
        self.detour(parent, _NUMBER.pack(_REFUSAL) + marshal.dumps(problem))

    def complain(self, problem: str) -> None:
        """Rank 0 warns of the first, as a firewall would make thousands of ranks say the same."""
        self.detour(0, _NUMBER.pack(_COMPLAINT) + marshal.dumps(problem))

    def _sort(self, sender: int, number: int, message: bytes) -> None:
        if number == _INVITATION:
            self._links.call(sender, Invitation(*marshal.loads(message)))
        elif number == _REFUSAL and sender in self._children:
            self.complain(marshal.loads(message))
        elif number == _COMPLAINT:
            self.warning = self.warning or (
                f"{marshal.loads(message)}. Ranks that cannot connect send their records through the "
                "torch.distributed store. Nothing is lost, but flushes are slow if that is so for many ranks"
            )
        elif number >= self._received[sender]:
            self._early[sender, number] = message
            while (sender, self._received[sender]) in self._early:
                self._in_order.append((sender, self._early.pop((sender, self._received[sender]))))
                self._received[sender] += 1
