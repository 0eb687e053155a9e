"""Links: TCP connections between a rank and its children. They are a short cut, and may fail at any time.

A link keeps each message until the other end has confirmed it. If it fails, falls silent or is closed, what it still
keeps takes the detour, and so may arrive twice and out of order.

These are bare sockets. With a TCPStore on each parent, a call to a frozen one would never return, whatever its timeout,
and the child's messages to rank 0 would be stuck behind it. Nothing here blocks, apart from looking up one host name.
"""

import contextlib
import hmac
import ipaddress
import math
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

_LONGEST_SILENCE = 2.0  # While a message is unconfirmed. A failing rank stays a little longer than this.
_LONGEST_GREETING = 30.0
_MOST_STRANGERS = 64  # Connections that have yet to show the password.
_NUMBER, _PASSWORD = 8, 16  # Their bytes.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # The program may have restored that signal's default.


class Invitation(NamedTuple):
    """Where a parent listens, and how it and its child know each other."""

    machine: str
    address: str
    port: int
    password: bytes
    answer: bytes


class Owner(Protocol):
    """What the links need of their transport. Each method may be called on any thread, and returns at once."""

    rank: int

    def arrived(self, sender: int, message: bytes) -> None: ...
    def detour(self, rank: int, message: bytes) -> None: ...
    def invite(self, rank: int, invitation: Invitation) -> None: ...
    def decline(self, parent: int, problem: str) -> None: ...
    def complain(self, problem: str) -> None: ...


class Links:
    """One rank's links, and the thread that serves them. A rank listens only once it has children."""

    def __init__(self, owner: Owner, store_address: tuple[str, int] | None) -> None:
        self._owner, self._store_address = owner, store_address
        self._lock = threading.Lock()
        self._ready: dict[int, _Link] = {}
        self._calling: dict[_Link, tuple[int, Invitation]] = {}
        self._strangers: list[_Link] = []
        self._invited: set[int] = set()  # One that cannot connect stays here, and so is not asked again.
        self._to_invite: list[int] = []
        self._listener: socket.socket | None = None
        self._passwords = os.urandom(_PASSWORD), os.urandom(_PASSWORD)
        self._wakeup: socket.socket | None = None
        self._closed = False

    def link_to(self, children: Collection[int]) -> None:
        """Invite those that lack a link, and drop the links to former children."""
        with self._lock:
            for rank in self._invited.difference(children):
                self._drop(rank)
            if new := [rank for rank in children if rank not in self._invited]:
                self._invited.update(new)
                self._to_invite += new
                self._wake()

    def call(self, parent: int, invitation: Invitation) -> None:
        with self._lock:
            self._drop(parent)
            try:
                if ipaddress.ip_address(invitation.address).is_loopback and invitation.machine != socket.gethostname():
                    raise OSError(f"on {invitation.machine}, the name of the store's host stands for this address")
                link = _Link(socket.socket(socket.AF_INET6 if ":" in invitation.address else socket.AF_INET))
            except OSError as error:
                self._cannot_connect(parent, invitation, error)
                return
            self._calling[link] = parent, invitation
            link.socket.connect_ex((invitation.address, invitation.port))  # Its failure shows at the first read.
            link.put(invitation.password + _bytes_of(self._owner.rank))
            self._wake()

    def send(self, rank: int, message: bytes) -> None:
        with self._lock:
            if (link := self._ready.get(rank)) is None:
                self._owner.detour(rank, message)
            else:
                link.put(message)
                link.unconfirmed.append(message)
                self._wake()

    def busy(self, receiver: int | None) -> bool:
        with self._lock:
            return any(link.unconfirmed for rank, link in self._ready.items() if receiver in (None, rank))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for rank in list(self._ready):
                self._drop(rank)
            for link in (*self._calling, *self._strangers):
                _close(link.socket)
            for other in filter(None, (self._listener, self._wakeup)):
                _close(other)

    def _wake(self) -> None:
        if self._wakeup is not None:
            with contextlib.suppress(OSError):  # It is full of earlier calls, or closed.
                self._wakeup.send(b"!", _NO_SIGPIPE)
        elif not self._closed:
            try:
                self._wakeup, woken = socket.socketpair()
                self._wakeup.setblocking(False)
                threading.Thread(target=self._serve, args=(woken,), name="lbsummary links", daemon=True).start()
            except (OSError, RuntimeError) as error:
                self._owner.complain(f"rank {self._owner.rank} cannot serve connections ({error})")

    def _serve(self, woken: socket.socket) -> None:
        woken.setblocking(False)
        try:
            while not self._closed:
                if self._to_invite:
                    self._send_invitations()
                with self._lock:
                    if self._closed:
                        return
                    self._turn()
                    poll, seconds = self._next_events(woken)
                poll.poll(None if seconds == math.inf else 1000 * max(seconds, 0))
                with contextlib.suppress(BlockingIOError):
                    woken.recv(4096)
        except Exception as error:  # Whatever it is, the detour remains.
            self._owner.complain(f"rank {self._owner.rank} cannot serve connections ({error!r})")
        finally:
            self.close()
            woken.close()

    def _send_invitations(self) -> None:
        try:
            listener = self._listener or _listen_towards(self._store_address)
        except OSError as error:
            self._owner.complain(f"rank {self._owner.rank} cannot listen for other ranks ({error})")
            self._to_invite = []
            return
        with self._lock:
            self._listener = listener
            while self._to_invite and not self._closed:
                address, port = listener.getsockname()[:2]
                invitation = Invitation(socket.gethostname(), address, port, *self._passwords)
                self._owner.invite(self._to_invite.pop(), invitation)

    def _turn(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            if self._listener is not None:
                self._strangers.append(_Link(self._listener.accept()[0]))
        for link in self._strangers[:]:
            self._admit(link)
        for link in list(self._calling):
            self._await_answer(link)
        for rank, link in list(self._ready.items()):
            try:
                for message in link.read():
                    self._owner.arrived(rank, message)
                    link.put(b"")
                link.write()
            except OSError:
                self._drop(rank)

    def _admit(self, link: "_Link") -> None:
        password, answer = self._passwords
        with contextlib.suppress(OSError):
            greeting = next(link.read(), b"")
            rank = int.from_bytes(greeting[_PASSWORD:], "little")
            if hmac.compare_digest(greeting[:_PASSWORD], password) and rank in self._invited - self._ready.keys():
                link.is_greeted, self._ready[rank] = True, link
                link.put(answer)
            elif not greeting and len(self._strangers) <= _MOST_STRANGERS:
                link.write()
                return
        self._strangers.remove(link)
        if not link.is_greeted:
            _close(link.socket)

    def _await_answer(self, link: "_Link") -> None:
        parent, invitation = self._calling[link]
        try:
            if not (answer := next(link.read(), b"")):
                link.write()
                return
            if answer != invitation.answer:
                raise OSError("another program answers there")
            self._drop(parent)
            link.is_greeted, self._ready[parent] = True, link
        except OSError as error:
            _close(link.socket)
            self._cannot_connect(parent, invitation, error)
        del self._calling[link]

    def _cannot_connect(self, parent: int, invitation: Invitation, error: OSError) -> None:
        place = f"rank {parent} at {invitation.address}, port {invitation.port}"
        self._owner.decline(parent, f"rank {self._owner.rank} cannot connect to {place} ({error})")

    def _drop(self, rank: int) -> None:
        self._invited.discard(rank)
        if (link := self._ready.pop(rank, None)) is not None:
            _close(link.socket)
            for message in link.unconfirmed:
                self._owner.detour(rank, message)

    def _next_events(self, woken: socket.socket) -> tuple["select.poll", float]:
        """What to sleep on, and for how many seconds."""
        poll, links = select.poll(), [*self._ready.values(), *self._calling, *self._strangers]
        for other in filter(None, (woken, self._listener)):
            poll.register(other, select.POLLIN)
        for link in links:
            poll.register(link.socket, select.POLLIN | (select.POLLOUT if link.unwritten else 0))
        return poll, min((link.deadline for link in links), default=math.inf) - time.monotonic()


class _Link:
    """One connection. It carries frames: a length and as many bytes. An empty frame confirms the oldest message."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        with contextlib.suppress(OSError):  # It is reset already, which the first read shows.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.is_greeted = connection, False
        self.unwritten: deque[memoryview] = deque()
        self.unconfirmed: deque[bytes] = deque()
        self._part, self._filled, self._is_length = bytearray(_NUMBER), 0, True  # Of what is being read.
        self._moved_at = time.monotonic()

    @property
    def deadline(self) -> float:
        if not self.is_greeted:
            return self._moved_at + _LONGEST_GREETING
        return self._moved_at + _LONGEST_SILENCE if self.unconfirmed else math.inf

    def put(self, frame: bytes) -> None:
        self.unwritten.append(memoryview(_bytes_of(len(frame)) + frame))
        self._moved_at = time.monotonic()

    def write(self) -> None:
        """Write what the socket takes. Raises if no byte has moved by the deadline, so read first."""
        with contextlib.suppress(BlockingIOError):
            while self.unwritten:
                count = self.socket.send(self.unwritten[0], _NO_SIGPIPE)
                if rest := self.unwritten.popleft()[count:]:
                    self.unwritten.appendleft(rest)
                self._moved_at = time.monotonic()
        if time.monotonic() > self.deadline:
            raise TimeoutError("no answer")

    def read(self) -> Iterator[bytes]:
        """The frames that have arrived whole, apart from confirmations."""
        with contextlib.suppress(BlockingIOError):
            while count := self.socket.recv_into(memoryview(self._part)[self._filled :]):
                self._filled, self._moved_at = self._filled + count, time.monotonic()
                if self._filled < len(self._part):
                    continue
                part, self._part, self._filled = bytes(self._part), bytearray(_NUMBER), 0
                if not self._is_length:
                    self._is_length = True
                    yield part
                elif not (length := int.from_bytes(part, "little")) and self.unconfirmed:
                    self.unconfirmed.popleft()
                elif length and (self.is_greeted or length <= _PASSWORD + _NUMBER):
                    self._part, self._is_length = bytearray(length), False
                else:
                    raise OSError("another program answers there")
            raise ConnectionError("the other end has closed the connection")


def _listen_towards(store_address: tuple[str, int] | None) -> socket.socket:
    """Listen only on the interface by which the store is reached: all ranks are known to share that network."""
    if store_address is None:
        raise OSError("the group's store is no TCPStore, so the job's network is not known")
    problem = OSError()
    for family, kind, _, _, address in socket.getaddrinfo(*store_address, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # This sends nothing: it only chooses the route.
                listener = socket.create_server((probe.getsockname()[0], 0), family=family)
        except OSError as error:
            problem = error
        else:
            listener.setblocking(False)
            return listener
    raise problem


def _close(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # Or a forked child's copy would keep it open.
    connection.close()


def _bytes_of(number: int) -> bytes:
    return number.to_bytes(_NUMBER, "little")
