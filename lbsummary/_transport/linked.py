"""The transport of a large torch.distributed job, whose store could not carry all ranks' records.

A parent invites each child through the store, and from then on the two use a link of their own. The store remains the
way between any other two ranks, and whenever a link is down. A link may lose a message, so one that the receiver has
not confirmed in time goes through the store as well. Each pair's messages are therefore numbered, and the receiver
puts them in order and drops those that have come both ways.
"""

import enum
import struct
import time
from collections import Counter, deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from .store import StoreTransport

if TYPE_CHECKING:
    from .links import Links

_TIME_TO_CONFIRM = 2.0  # A failing rank stays a little longer than this.
_SLOWEST_RATE = 10e6  # In bytes a second. A large message gets the time that it takes at this rate on top.
_HEADER = struct.Struct("<Bq")  # A packet's kind, and the number of the message that it holds or confirms.


class _Kind(enum.IntEnum):
    """What a packet holds."""

    MESSAGE = enum.auto()
    CONFIRMATION = enum.auto()
    INVITATION = enum.auto()
    COMPLAINT = enum.auto()


class _Unconfirmed(NamedTuple):
    """A packet that a link has taken, and when to send it through the store."""

    packet: bytes
    deadline: float


class LinkedTransport(StoreTransport):
    """The transport over torch.distributed, with links along the tree."""

    wakes = False  # The links are polled.

    def __init__(self, group: Any) -> None:
        super().__init__(group, is_large=True)
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._unconfirmed: dict[tuple[int, int], _Unconfirmed] = {}  # By receiver and number.
        self._early: dict[tuple[int, int], bytes] = {}  # By sender and number.
        self._in_order: deque[tuple[int, bytes]] = deque()
        self._parent: int | None = None
        self._invited: set[int] = set()
        self._invitations: dict[int, bytes] = {}  # Those not yet followed, by sender.
        self._links: Links | None = None
        self._lack_of_links = ""
        try:
            from . import links

            self._links = links.Links(self.rank, self._sending.server_address, self._complain)
        except ImportError as error:
            self._lack_of_links = f"rank {self.rank} cannot connect to others without `pip install pyzmq` ({error})"
        except OSError as error:
            self._lack_of_links = f"rank {self.rank} cannot connect to others ({error})"
        if self._links is None and self.rank == 0:  # Any other rank complains only if it is invited.
            self._warn(self._lack_of_links)

    def link_to(self, parent: int | None, children: Collection[int]) -> None:
        if self._links is None:
            return
        for child in children:
            if child not in self._invited:
                self._invited.add(child)
                if (invitation := self._links.invitation()) is not None:
                    self._send_by_store(child, _packet(_Kind.INVITATION, invitation))
        if parent != self._parent:
            self._parent = parent
            self._links.hang_up()
        if parent in self._invitations:
            self._links.call(parent, self._invitations.pop(parent))
        self._links.check_call()

    def send(self, rank: int, message: bytes) -> None:
        number = self._sent[rank]
        self._sent[rank] += 1
        packet = _packet(_Kind.MESSAGE, message, number)
        if self._links is not None and self._links.send(rank, packet):
            deadline = time.monotonic() + _TIME_TO_CONFIRM + len(packet) / _SLOWEST_RATE
            self._unconfirmed[rank, number] = _Unconfirmed(packet, deadline)
        else:
            self._send_by_store(rank, packet)

    def receive(self) -> tuple[int, bytes] | None:
        if not self._in_order:
            self._read_links()
            while (arrival := super().receive()) is not None:
                self._take(*arrival)
            self._resend_overdue()
        return self._in_order.popleft() if self._in_order else None

    def busy(self, receiver: int | None = None) -> bool:
        if any(receiver is None or rank == receiver for rank, _ in self._unconfirmed):
            return True
        return super().busy(receiver)

    def close(self, tidy: bool) -> None:
        for (rank, _), unconfirmed in self._unconfirmed.items():
            self._send_by_store(rank, unconfirmed.packet)
        self._unconfirmed.clear()
        if self._links is not None:
            self._links.close()
        super().close(tidy)

    def _send_by_store(self, rank: int, packet: bytes) -> None:
        super().send(rank, packet)

    def _read_links(self) -> None:
        if self._links is None:
            return
        for sender, packet in self._links.receive():
            kind, number = _HEADER.unpack_from(packet)
            if kind == _Kind.MESSAGE:
                self._links.send(sender, _packet(_Kind.CONFIRMATION, b"", number))
            self._take(sender, packet)

    def _resend_overdue(self) -> None:
        now = time.monotonic()
        for (rank, number), unconfirmed in list(self._unconfirmed.items()):
            if now >= unconfirmed.deadline:
                self._send_by_store(rank, unconfirmed.packet)
                del self._unconfirmed[rank, number]

    def _take(self, sender: int, packet: bytes) -> None:
        kind, number = _HEADER.unpack_from(packet)
        content = packet[_HEADER.size :]
        if kind == _Kind.MESSAGE:
            self._put_in_order(sender, number, content)
        elif kind == _Kind.CONFIRMATION:
            self._unconfirmed.pop((sender, number), None)
        elif kind == _Kind.COMPLAINT:
            self._warn(content.decode())
        elif self._links is None:
            self._complain(self._lack_of_links)
        else:
            self._invitations[sender] = content

    def _put_in_order(self, sender: int, number: int, message: bytes) -> None:
        if number < self._received[sender]:  # It has come both ways.
            return
        self._early[sender, number] = message
        while (sender, self._received[sender]) in self._early:
            self._in_order.append((sender, self._early.pop((sender, self._received[sender]))))
            self._received[sender] += 1

    def _complain(self, problem: str) -> None:
        """Tell rank 0. It warns only of the first problem, as a firewall would make thousands of ranks say the same."""
        self._send_by_store(0, _packet(_Kind.COMPLAINT, problem.encode(errors="replace")))

    def _warn(self, problem: str) -> None:
        if not self.warning:
            self.warning = (
                f"{problem}. Ranks that cannot connect send their records through the torch.distributed store. "
                "Nothing is lost, but flushes are slow if that is so for many ranks"
            )


def _packet(kind: _Kind, content: bytes, number: int = 0) -> bytes:
    return _HEADER.pack(kind, number) + content
