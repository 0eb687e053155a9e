"""Mailboxes in the key-value store behind a torch.distributed group.

The group's own backend will not do: NCCL carries no host bytes, and Gloo can neither probe for a message nor survive a
timeout. The store is there under every backend, opens no new port, and cannot mix with the user's collectives.

A call to a frozen store never returns and cannot be interrupted, so all calls are made on two threads of this module.
With a connection of its own, the receiving one sleeps in the store's wait(), so a waiting rank puts no load on the
server. On the group's connection that would block everybody else, so there it polls.
"""

import atexit
import contextlib
import datetime
import math
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed

from .._base.errors import SummaryError
from .._base.threads import Wakeup
from .base import Transport

_PIECE = 2**22  # TCPStore refuses values of 8 MiB.
_LINGER = 1.0
_LONGEST_NAP = 0.25  # While the ranks look for each other.
_POLLS_A_SECOND = 5000  # By all idle ranks of a large job together, as far as the next two bounds allow.
_LEAST_IDLE_PAUSE = 0.05
_MOST_IDLE_PAUSE = 1.0  # A roll call after a failure must still be answered in time.
_SLOW_ANSWER = 0.5
_FOR_EVER = datetime.timedelta(days=20)  # The store logs each wait that times out, and counts milliseconds in 32 bits.
_BEACON = "lbsummary/beacon"
_USUAL_WAIT = 0.25  # For a new connection.
_LONGEST_WAIT_AT_EXIT = 10.0

_spares: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_openers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class StoreTransport(Transport):
    """The transport over torch.distributed.

    A sender draws a number from the receiver's counter, fills the slot of that number, and sets the receiver's flag.
    """

    def __init__(self, group: Any, is_large: bool = False) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._is_large = is_large
        # In a large job, two more connections for each rank would use up the open files of the store's host.
        may_connect = not is_large or self.rank == 0
        self._sending = Connection(group, may_connect)
        self._receiving = Connection(group, may_connect)
        self._used_at = time.monotonic()  # When a message last went or came through the store.
        self._prefix = ""
        self._outbox: deque[tuple[int, bytes]] = deque()
        self._inbox: deque[tuple[int, bytes]] = deque()
        self._asked_at: float | None = None  # When the sending thread made the call that it is in.
        self._cause = ""
        self._work = Wakeup()  # For the sending thread.
        self._look = Wakeup()  # For the receiving thread, while it polls.
        self._closing = self._tidy = False
        self._sender = threading.Thread(target=self._send_all, name="lbsummary store sender", daemon=True)
        self._receiver = threading.Thread(target=self._receive_all, name="lbsummary store receiver", daemon=True)

    @property
    def wakes(self) -> bool:
        return self._receiving.is_private

    def start(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._sender.start()

    def send(self, rank: int, message: bytes) -> None:
        self._outbox.append((rank, message))
        self._work.set()
        self._used_at = time.monotonic()
        self._look.set()

    def receive(self) -> tuple[int, bytes] | None:
        if not self._is_large:
            self._look.set()
        return self._inbox.popleft() if self._inbox else None

    def busy(self, receiver: int | None = None) -> bool:
        return bool(self._outbox) and not self.broken

    def trouble(self) -> str:
        asked_at = self._asked_at
        if asked_at is not None and time.monotonic() - asked_at > _SLOW_ANSWER:
            return "the torch.distributed store does not answer; the process that hosts it may be stopped"
        return self._cause

    def close(self, tidy: bool) -> None:
        self._tidy, self._closing = tidy, True
        self._work.set()
        is_frozen = bool(self.trouble()) and not self.broken
        if not is_frozen:
            self._sender.join(_LINGER + _SLOW_ANSWER)

    def _send_all(self) -> None:
        with self._unless_broken():
            self._sending.open()
            self._prefix = f"lbsummary/{uuid.uuid4().hex}" if self.rank == 0 else self._find_prefix()
            if not self._prefix:
                return
            self._receiver.start()
            start, needs_beacon = time.monotonic(), self.rank == 0
            while not self._closing or self._outbox:
                if needs_beacon:
                    needs_beacon = self._show_prefix()
                self._work.wait(_nap_since(start) if needs_beacon else None)
                while self._outbox:
                    with self._asking() as store:
                        self._post(store, *self._outbox[0])
                    self._outbox.popleft()
            self._leave(self._sending.store())
            self._sending.release()

    def _post(self, store: Any, rank: int, message: bytes) -> None:
        mailbox = f"{self._prefix}/{rank}"
        slot = f"{mailbox}/{store.add(mailbox, 1)}"
        pieces = math.ceil(len(message) / _PIECE)
        for index in range(1, pieces):
            store.set(f"{slot}/{index}", message[index * _PIECE : (index + 1) * _PIECE])
        # The head goes last, so whoever sees it finds the rest.
        head = b"%d %d " % (self.rank, pieces) + message[:_PIECE]
        store.multi_set([slot, f"{mailbox}/flag"], [head, b"!"])

    def _receive_all(self) -> None:
        mailbox = f"{self._prefix}/{self.rank}"
        drawn = 0  # How many slots the senders have drawn.
        unread: list[int] = []
        with self._unless_broken():
            self._receiving.open()
            while (store := self._await_flag(f"{mailbox}/flag")) is not None:
                earlier, drawn = drawn, store.add(mailbox, 0)
                unread += range(earlier + 1, drawn + 1)
                # A sender that died may leave its slot empty for ever. Newest first: a sender fills its slots in
                # order, so its earlier ones are then seen as well.
                filled = {number for number in reversed(unread) if store.check([f"{mailbox}/{number}"])}
                unread = [number for number in unread if number not in filled]
                self._inbox.extend([_empty_slot(store, f"{mailbox}/{number}") for number in sorted(filled)])
                self._wake()
            self._receiving.release()

    def _await_flag(self, flag: str) -> Any:
        """The store to read from, or None once the transport closes."""
        while not self._closing:
            store = self._receiving.store()
            if self._receiving.is_private:
                store.wait([flag], _FOR_EVER)
            elif not store.check([flag]):
                self._look.wait(self._pause_between_polls())
                continue
            store.delete_key(flag)
            self._used_at = time.monotonic()
            return None if self._closing else store
        return None

    def _pause_between_polls(self) -> float | None:
        """None if each call of `receive` asks for a poll. Otherwise it grows for as long as the store is not used."""
        if not self._is_large:
            return None
        idle_pause = min(max(self.size / _POLLS_A_SECOND, _LEAST_IDLE_PAUSE), _MOST_IDLE_PAUSE)
        unused_for = time.monotonic() - self._used_at
        shortest_pause = idle_pause / 50
        return min(shortest_pause + unused_for / 4, idle_pause)

    def _leave(self, store: Any) -> None:
        """Without torchrun the store lives in rank 0, which must stay until the others have read their last mail."""
        mailbox, closed = f"{self._prefix}/{self.rank}", f"{self._prefix}/closed"
        store.set(f"{mailbox}/flag", b"!")
        self._look.set()
        self._receiver.join(_LINGER)
        store.delete_key(f"{mailbox}/flag")
        if self._tidy:
            store.delete_key(mailbox)
        count, start = store.add(closed, 1), time.monotonic()
        if self.rank != 0:
            return
        while count < self.size and time.monotonic() < start + _LINGER:
            time.sleep(_nap_since(start))
            count = store.add(closed, 0)
        if count == self.size:
            store.delete_key(closed)

    def _show_prefix(self) -> bool:
        """Change the beacon, unless all ranks have joined. Returns whether any is still missing.

        The store outlives a restart by torchrun, so only a beacon that changes shows that its prefix is live.
        """
        joined = f"{self._prefix}/joined"
        with self._asking() as store:
            if store.add(joined, 0) >= self.size - 1:
                store.delete_key(joined)
                return False
            store.set(_BEACON, f"{self._prefix} {uuid.uuid4().hex}")
        return True

    def _find_prefix(self) -> str:
        """Wait until the beacon changes. Empty if the transport closes first."""
        earlier, start = None, time.monotonic()
        while not self._closing:
            with self._asking() as store:
                beacon: bytes = store.get(_BEACON) if store.check([_BEACON]) else b""
                if earlier is not None and beacon != earlier:
                    prefix = beacon.split()[0].decode()
                    store.add(f"{prefix}/joined", 1)
                    return prefix
            earlier = beacon
            time.sleep(_nap_since(start))
        return ""

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        self._asked_at = time.monotonic()
        try:
            yield self._sending.store()
        finally:
            self._asked_at = None

    @contextlib.contextmanager
    def _unless_broken(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._cause = "the torch.distributed store is gone: " + str(error).partition("\n")[0]
            self.broken = True
            self._wake()


class Connection:
    """One thread's connection to the store: the group's own, until a private one is open.

    The group's connection is blocked by any thread that waits on it, ours or the user's. Opening another one can take
    seconds, as torch looks up the host's name, so that is done on the side and the result is kept for the next Summary.
    """

    def __init__(self, group: Any, may_connect: bool) -> None:
        self.is_private = False
        # Holding this also keeps a server in this process alive after the group is destroyed.
        self._store = self._shared = _store_of(group)
        self._spares = _spares.setdefault(group, [])
        inner = self._shared
        while hasattr(inner, "underlying_store"):
            inner = inner.underlying_store
        self.server_address = (inner.host, inner.port) if type(inner).__name__ == "TCPStore" else None
        # Other stores poll inside their wait(), and older versions of torch cannot open another connection.
        self._can_be_private = may_connect and self.server_address is not None and hasattr(self._shared, "clone")

    def open(self) -> None:
        if self._can_be_private and not self._switch():
            opener = threading.Thread(target=self._clone, name="lbsummary store opener", daemon=True)
            _openers.add(opener)
            opener.start()
            opener.join(_USUAL_WAIT)
            self._switch()

    def store(self) -> Any:
        if self._can_be_private and not self.is_private and self._switch():
            self._shared.check(["lbsummary"])  # Its answer shows that what was set on it cannot be overtaken.
        return self._store

    def release(self) -> None:
        if self.is_private:
            self._spares.append(self._store)

    def _switch(self) -> bool:
        """Take a spare private connection, if there is one."""
        with contextlib.suppress(IndexError):
            self._store, self.is_private = self._spares.pop(), True
        return self.is_private

    def _clone(self) -> None:
        with contextlib.suppress(RuntimeError):  # The shared connection then shows what is wrong.
            self._spares.append(self._shared.clone())


@atexit.register
def _await_openers() -> None:
    """A thread that returns from torch's C++ code while the interpreter shuts down aborts the process."""
    for opener in list(_openers):
        opener.join(_LONGEST_WAIT_AT_EXIT)


def _store_of(group: Any) -> Any:
    """The one private name of torch.distributed that is used. Newer versions of torch also have a public way."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    if find := getattr(torch.distributed.distributed_c10d, "_get_process_group_store", None):
        return find(group)
    raise SummaryError('this version of torch hides the store of a group: pass comm= an MPI communicator, or "self"')


def _empty_slot(store: Any, slot: str) -> tuple[int, bytes]:
    """Its sender and its message."""
    sender, pieces, first = _take(store, slot).split(b" ", 2)
    rest = [_take(store, f"{slot}/{index}") for index in range(1, int(pieces))]
    return int(sender), b"".join([first, *rest])


def _take(store: Any, key: str) -> bytes:
    value: bytes = store.get(key)
    store.delete_key(key)
    return value


def _nap_since(start: float) -> float:
    return min(0.0005 + (time.monotonic() - start) / 4, _LONGEST_NAP)
