"""Mailboxes in the key-value store behind a torch.distributed group.

The group's own backend will not do: NCCL carries no host bytes, and Gloo can neither probe for a message nor survive a
timeout. The store is there under every backend, opens no new port, and cannot mix with the user's collectives.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator
from typing import Any

import torch.distributed

from .base import Transport

_PIECE = 2**22  # TCPStore refuses values of 8 MiB.
_LINGER = 1.0
_BEACON = "lbsummary/beacon"


class StoreTransport(Transport):
    """A sender draws a number from the receiver's counter, and then fills the slot of that number."""

    longest_nap = 0.02  # All ranks poll one server.

    def __init__(self, group: Any) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._store: Any = torch.distributed.distributed_c10d._get_process_group_store(group)
        self._prefix = "" if self.rank else f"lbsummary/{uuid.uuid4().hex}"
        self._all_have_joined = False
        self._beacon: bytes | None = None
        self._unsent: list[tuple[int, bytes]] = []
        self._drawn = 0
        self._unread: list[int] = []

    def send(self, rank: int, message: bytes) -> None:
        if not self._prefix:
            self._unsent.append((rank, message))
            return
        with self._unless_broken():
            slot = f"{self._prefix}/{rank}/{self._store.add(f'{self._prefix}/{rank}', 1)}"
            pieces = range(0, len(message), _PIECE)
            for index in range(1, len(pieces)):
                self._store.set(f"{slot}/{index}", message[pieces[index] : pieces[index] + _PIECE])
            # The head goes last, so whoever sees it finds the rest.
            self._store.set(slot, b"%d %d " % (self.rank, len(pieces)) + message[:_PIECE])

    def receive(self) -> tuple[int, bytes] | None:
        with self._unless_broken():
            if self.rank == 0:
                self._show_prefix()
            elif not self._find_prefix():
                return None
            mailbox = f"{self._prefix}/{self.rank}"
            drawn = self._store.add(mailbox, 0)
            self._unread.extend(range(self._drawn + 1, drawn + 1))
            self._drawn = drawn
            for number in self._unread:  # A sender that died may leave its slot empty for ever.
                if self._store.check([f"{mailbox}/{number}"]):
                    self._unread.remove(number)
                    sender, count, first = self._take(f"{mailbox}/{number}").split(b" ", 2)
                    rest = [self._take(f"{mailbox}/{number}/{index}") for index in range(1, int(count))]
                    return int(sender), b"".join([first, *rest])
        return None

    def close(self, tidy: bool) -> None:
        """Without torchrun the store lives in rank 0, which must stay until the others have read their last mail."""
        if not self._prefix:
            return
        closed = f"{self._prefix}/closed"
        with self._unless_broken():
            if tidy:
                self._store.delete_key(f"{self._prefix}/{self.rank}")
            count = self._store.add(closed, 1)
            deadline = time.monotonic() + _LINGER
            while self.rank == 0 and count < self.size and time.monotonic() < deadline:
                time.sleep(0.0005)
                count = self._store.add(closed, 0)
            if count == self.size and self.rank == 0:
                self._store.delete_key(closed)

    def _show_prefix(self) -> None:
        """The store outlives a restart by torchrun, so rank 0 shows with a changing beacon that its prefix is live."""
        if not self._all_have_joined:
            self._all_have_joined = self._store.add(f"{self._prefix}/joined", 0) >= self.size - 1
            if self._all_have_joined:
                self._store.delete_key(f"{self._prefix}/joined")
            else:
                self._store.set(_BEACON, f"{self._prefix} {uuid.uuid4().hex}")

    def _find_prefix(self) -> bool:
        if not self._prefix:
            earlier, self._beacon = self._beacon, self._store.get(_BEACON) if self._store.check([_BEACON]) else b""
            if earlier not in (None, self._beacon):
                self._prefix = self._beacon.split()[0].decode()
                self._store.add(f"{self._prefix}/joined", 1)
                while self._unsent:
                    self.send(*self._unsent.pop(0))
        return bool(self._prefix)

    def _take(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        self._store.delete_key(key)
        return value

    @contextlib.contextmanager
    def _unless_broken(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.broken = "the torch.distributed store is gone: " + str(error).partition("\n")[0]
