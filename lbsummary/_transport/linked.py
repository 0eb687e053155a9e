"""The transport of a large torch.distributed job, whose store could not carry all ranks' records.

A parent invites each child through the store, and from then on the two use a link of their own. The store remains the
way between any other two ranks, and whenever a link is down. So each pair's messages are numbered, and the receiver
puts them in order and drops those that have come both ways.
"""

import marshal
import struct
from collections import Counter, deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from .store import StoreTransport

if TYPE_CHECKING:
    from .links import Invitation, Links

_NUMBER = struct.Struct("<q")
# These stand in place of a message's number.
_INVITATION = -1
_COMPLAINT = -2


class LinkedTransport(StoreTransport):
    """The transport over torch.distributed, with links along the tree."""

    def __init__(self, group: Any) -> None:
        # Two more connections for each rank would use up the open files of the store's host.
        super().__init__(group, may_connect=group.rank() == 0)
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._early: dict[tuple[int, int], bytes] = {}  # By sender and number.
        self._in_order: deque[tuple[int, bytes]] = deque()
        self._links: Links | None = None
        self._lack_of_links = ""
        try:
            from . import links
        except ImportError as error:
            self._lack_of_links = f"rank {self.rank} cannot connect to others without `pip install pyzmq` ({error})"
        else:
            self._links = links.Links(self, self._sending.server_address)
        if self.rank == 0 and self._lack_of_links:
            self._warn(self._lack_of_links)

    def link_to(self, children: Collection[int]) -> None:
        if self._links is not None:
            self._links.link_to(children)

    def send(self, rank: int, message: bytes) -> None:
        numbered = _NUMBER.pack(self._sent[rank]) + message
        self._sent[rank] += 1
        if self._links is None:
            self.detour(rank, numbered)
        else:
            self._links.send(rank, numbered)

    def receive(self) -> tuple[int, bytes] | None:
        while not self._in_order:
            arrival = super().receive()
            if arrival is None:
                return None
            self._sort(*arrival)
        return self._in_order.popleft()

    def busy(self, receiver: int | None = None) -> bool:
        if self._links is not None and self._links.busy(receiver):
            return True
        return super().busy(receiver)

    def close(self, tidy: bool) -> None:
        if self._links is not None:
            self._links.close()
        super().close(tidy)

    def arrived(self, sender: int, message: bytes) -> None:
        self._inbox.append((sender, message))
        self._wake()

    def detour(self, rank: int, message: bytes) -> None:
        super().send(rank, message)

    def invite(self, rank: int, invitation: "Invitation") -> None:
        self.detour(rank, _NUMBER.pack(_INVITATION) + marshal.dumps(tuple(invitation)))

    def complain(self, problem: str) -> None:
        """Tell rank 0. It warns only of the first problem, as a firewall would make thousands of ranks say the same."""
        self.detour(0, _NUMBER.pack(_COMPLAINT) + marshal.dumps(problem))

    def _sort(self, sender: int, data: bytes) -> None:
        (number,) = _NUMBER.unpack_from(data)
        message = data[_NUMBER.size :]
        if number == _INVITATION:
            self._follow_invitation(sender, marshal.loads(message))
        elif number == _COMPLAINT:
            self._warn(marshal.loads(message))
        elif number >= self._received[sender]:
            self._early[sender, number] = message
            while (sender, self._received[sender]) in self._early:
                self._in_order.append((sender, self._early.pop((sender, self._received[sender]))))
                self._received[sender] += 1

    def _follow_invitation(self, parent: int, fields: tuple[Any, ...]) -> None:
        if self._links is None:
            self.complain(self._lack_of_links)
            return
        from .links import Invitation

        self._links.call(parent, Invitation(*fields))

    def _warn(self, problem: str) -> None:
        if not self.warning:
            self.warning = (
                f"{problem}. Ranks that cannot connect send their records through the torch.distributed store. "
                "Nothing is lost, but flushes are slow if that is so for many ranks"
            )
