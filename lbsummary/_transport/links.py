"""Links: ZeroMQ connections between a rank and its children. They are a short cut, and may fail at any time.

ZeroMQ connects, frames, authenticates and encrypts, and connects again after a break. But it loses what was under way
at the break, and does not say so. So a link keeps each message until the other end has confirmed it. If that takes too
long, the link is down: what it keeps takes the detour through the store, and may thus arrive twice and out of order.
A link is up from the moment that a ping is answered.

Importing this module needs pyzmq.
"""

import contextlib
import ipaddress
import itertools
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import zmq
from zmq.utils import z85

from .._base.threads import await_end

_LONGEST_SILENCE = 2.0  # While a message is unconfirmed. A failing rank stays a little longer than this.
_SLOWEST_RATE = 10e6  # In bytes a second. A large message gets the time that it takes at this rate on top.
_TIME_TO_CONNECT = 30.0  # After which a parent complains of a child. The child goes on trying.
_DEAD_CONNECTION_MS = 10_000  # TCP by itself would retry for a quarter of an hour, at ever longer pauses.
_LONGEST_RETRY_PAUSE_MS = 5_000
_LINGER_MS = 200  # For the last confirmations to leave.

# The first frame of each packet. A ping is empty, as is what ZeroMQ sends by itself on each new connection.
_PING = b""
_PONG = b"pong"
_MESSAGE = b"message"  # A ticket and the message follow.
_CONFIRMATION = b"confirmation"  # The ticket follows.

_DOORBELL = "inproc://doorbell"
_AUTHENTICATION = "inproc://zeromq.zap.01"  # Where ZeroMQ asks whether to admit a client.

_Socket: TypeAlias = "zmq.Socket[bytes]"


class Invitation(NamedTuple):
    """Where a parent listens, and the CURVE keys by which it and its child know each other."""

    round: int  # Tells a late invitation by a former parent from that of the present one.
    host_name: str
    address: str
    port: int
    parent_key: bytes
    child_key: bytes
    child_secret: bytes


class Owner(Protocol):
    """What the links need of their transport. Each method may be called on any thread, and returns at once."""

    rank: int

    def arrived(self, sender: int, message: bytes) -> None: ...
    def detour(self, rank: int, message: bytes) -> None: ...
    def invite(self, rank: int, invitation: Invitation) -> None: ...
    def complain(self, problem: str) -> None: ...


@dataclass
class _Link:
    """What one end knows of a link."""

    is_up: bool = False
    unconfirmed: dict[bytes, bytes] = field(default_factory=dict)  # Messages by their ticket, the oldest first.
    waiting_since: float = 0.0  # For the confirmation of the oldest.
    complain_at: float = math.inf  # Set while a child has not followed its invitation.

    @property
    def give_up_at(self) -> float:
        if not self.unconfirmed:
            return math.inf
        oldest = next(iter(self.unconfirmed.values()))
        return self.waiting_since + _LONGEST_SILENCE + len(oldest) / _SLOWEST_RATE

    def confirm(self, ticket: bytes) -> None:
        # If an older message is still here, it was lost in a break, and its time must go on running out.
        if ticket == next(iter(self.unconfirmed), None):
            self.waiting_since = time.monotonic()
        self.unconfirmed.pop(ticket, None)


class Links:
    """One rank's links, and the thread that serves them. A rank listens only once it has children.

    A ZeroMQ socket must stay on one thread. So the public methods only note what is wanted, and ring the doorbell.
    """

    def __init__(self, owner: Owner, store_address: tuple[str, int] | None) -> None:
        self._owner = owner
        self._store_address = store_address
        self._lock = threading.Lock()
        self._links: dict[int, _Link] = {}
        self._children: set[int] = set()
        self._round = 0
        self._tickets = itertools.count()
        self._to_invite: set[int] = set()
        self._to_call: deque[tuple[int, Invitation]] = deque()
        self._to_send: deque[tuple[int, list[bytes]]] = deque()
        self._is_closed = False
        self._doorbell: _Socket | None = None
        self._thread = threading.Thread(target=self._serve, name="lbsummary links", daemon=True)
        # Only that thread uses these.
        self._listener: _Listener | None = None
        self._caller: _Caller | None = None

    def link_to(self, children: Collection[int]) -> None:
        """Invite new children, and drop the links to former ones. Call it once after each round."""
        with self._lock:
            self._round += 1
            for rank in self._children.difference(children):
                self._drop(rank)
            new = set(children) - self._children
            self._children = set(children)
            if new:
                self._to_invite |= new
                self._ring()

    def call(self, parent: int, invitation: Invitation) -> None:
        """Follow a parent's invitation."""
        with self._lock:
            self._to_call.append((parent, invitation))
            self._ring()

    def send(self, rank: int, message: bytes) -> None:
        with self._lock:
            link = self._links.get(rank)
            if link is None:
                self._owner.detour(rank, message)
                return
            if link.is_up:
                if not link.unconfirmed:
                    link.waiting_since = time.monotonic()
                ticket = b"%d" % next(self._tickets)
                link.unconfirmed[ticket] = message
                self._to_send.append((rank, [_MESSAGE, ticket, message]))
            else:
                self._owner.detour(rank, message)
                self._to_send.append((rank, [_PING]))
            self._ring()

    def busy(self, receiver: int | None) -> bool:
        """Whether any message, or one to `receiver`, is unconfirmed."""
        with self._lock:
            awaited = [rank for rank, link in self._links.items() if link.unconfirmed]
        return bool(awaited) if receiver is None else receiver in awaited

    def close(self) -> None:
        with self._lock:
            if self._doorbell is not None:
                self._ring()
            self._drop_all()
        await_end(self._thread, 1.0)

    def _ring(self) -> None:
        """Wake the thread, or start it."""
        if self._is_closed:
            return
        if self._doorbell is not None:
            with contextlib.suppress(zmq.Again):  # It is full of earlier rings.
                self._doorbell.send(b"", zmq.NOBLOCK)
        elif self._thread.ident is None:
            try:
                self._thread.start()
            except RuntimeError as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._owner.complain(f"rank {self._owner.rank} cannot serve connections ({error!r})")
        self._drop_all()

    def _take_down(self, rank: int) -> None:
        link = self._links[rank]
        link.is_up = False
        for message in link.unconfirmed.values():
            self._owner.detour(rank, message)
        link.unconfirmed.clear()

    def _drop(self, rank: int) -> None:
        self._to_invite.discard(rank)
        if rank in self._links:
            self._take_down(rank)
            del self._links[rank]

    def _drop_all(self) -> None:
        self._is_closed = True
        for rank in list(self._links):
            self._drop(rank)

    # The rest runs on the thread.

    def _serve(self) -> None:
        context = None
        try:
            context = zmq.Context()
            context.linger = _LINGER_MS
            self._serve_until_closed(context)
        except Exception as error:  # Whatever it is, the detour remains.
            with self._lock:
                self._fail(error)
        finally:
            if context is not None:
                context.destroy(_LINGER_MS)

    def _serve_until_closed(self, context: "zmq.Context[_Socket]") -> None:
        with context.socket(zmq.PULL) as door:
            door.bind(_DOORBELL)
            with self._lock:
                self._doorbell = context.socket(zmq.PUSH)
                self._doorbell.connect(_DOORBELL)
            while not self._is_closed:
                _packets_at(door)
                if self._to_invite and self._listener is None:
                    self._listen(context)  # Outside the lock, as it may wait for a name server.
                with self._lock:
                    if self._is_closed:
                        return
                    self._send_invitations()
                    self._follow_invitations(context)
                    self._receive()
                    self._check_deadlines()
                    self._send_packets()
                    milliseconds = self._time_to_next_deadline()
                self._sleep(door, milliseconds)

    def _sleep(self, door: _Socket, milliseconds: int | None) -> None:
        """Until a packet arrives, the doorbell rings or the time is over."""
        poller = zmq.Poller()
        poller.register(door, zmq.POLLIN)
        if self._listener is not None:
            poller.register(self._listener.socket, zmq.POLLIN)
            poller.register(self._listener.gate, zmq.POLLIN)
        if self._caller is not None:
            poller.register(self._caller.socket, zmq.POLLIN)
        poller.poll(milliseconds)

    def _listen(self, context: "zmq.Context[_Socket]") -> None:
        try:
            self._listener = _Listener(context, _address_towards(self._store_address))
        except (OSError, zmq.ZMQError) as error:
            self._owner.complain(f"rank {self._owner.rank} cannot listen for other ranks ({error})")
            with self._lock:
                self._to_invite.clear()

    def _send_invitations(self) -> None:
        if self._listener is None:
            return
        for child in self._to_invite:
            self._links[child] = _Link(complain_at=time.monotonic() + _TIME_TO_CONNECT)
            self._owner.invite(child, self._listener.invitation(self._round))
        self._to_invite.clear()

    def _follow_invitations(self, context: "zmq.Context[_Socket]") -> None:
        while self._to_call:
            parent, invitation = self._to_call.popleft()
            if self._caller is not None:
                if invitation.round < self._caller.round:
                    continue
                self._drop(self._caller.parent)
                self._caller.socket.close()
                self._caller = None
            if ipaddress.ip_address(invitation.address).is_loopback and invitation.host_name != socket.gethostname():
                self._owner.complain(
                    f"rank {self._owner.rank} cannot connect to rank {parent}, because on {invitation.host_name} the "
                    f"name of the store's host stands for the loopback address {invitation.address}. Give torchrun "
                    "that host's IP address: as --master-addr, or with --rdzv-backend=c10d as each host's --local-addr"
                )
            else:
                self._caller = _Caller(context, self._owner.rank, parent, invitation)
                self._links[parent] = _Link()

    def _receive(self) -> None:
        if self._listener is not None:
            self._listener.admit_children()
            for name, *packet in _packets_at(self._listener.socket):
                self._take_packet(int(name), packet)
        if self._caller is not None:
            for packet in _packets_at(self._caller.socket):
                self._take_packet(self._caller.parent, packet)

    def _take_packet(self, sender: int, packet: list[bytes]) -> None:
        link = self._links.get(sender)
        if link is None:  # A former child, which gets no confirmation and so takes the detour.
            return
        kind, *contents = packet
        if kind == _MESSAGE:
            ticket, message = contents
            self._owner.arrived(sender, message)
            self._to_send.append((sender, [_CONFIRMATION, ticket]))
        elif kind == _CONFIRMATION:
            (ticket,) = contents
            link.confirm(ticket)
        elif kind == _PING:
            self._to_send.append((sender, [_PONG]))
            if sender in self._children and not link.is_up:  # A parent's first chance to reach a new connection.
                self._to_send.append((sender, [_PING]))
        elif kind == _PONG:
            link.is_up = True
            link.complain_at = math.inf

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        for rank, link in self._links.items():
            if now >= link.give_up_at:
                self._take_down(rank)
            if now >= link.complain_at:
                assert self._listener is not None
                link.complain_at = math.inf
                self._owner.complain(
                    f"rank {rank} has not connected to rank {self._owner.rank} at {self._listener.address}, port "
                    f"{self._listener.port}, within {_TIME_TO_CONNECT:g} s. A firewall may be in the way"
                )

    def _send_packets(self) -> None:
        while self._to_send:
            rank, packet = self._to_send.popleft()
            if rank not in self._links:
                continue
            try:
                if self._caller is not None and rank == self._caller.parent:
                    self._caller.socket.send_multipart(packet, zmq.NOBLOCK)
                elif self._listener is not None:
                    self._listener.socket.send_multipart([b"%d" % rank, *packet], zmq.NOBLOCK)
            except zmq.ZMQError:  # There is no connection at present.
                self._take_down(rank)

    def _time_to_next_deadline(self) -> int | None:
        """In milliseconds, or None if there is none."""
        deadlines = [min(link.give_up_at, link.complain_at) for link in self._links.values()]
        deadline = min(deadlines, default=math.inf)
        if deadline == math.inf:
            return None
        return max(0, math.ceil(1000 * (deadline - time.monotonic())))


class _Listener:
    """A parent's socket, to which all its children connect. It admits only the key that it has given them."""

    def __init__(self, context: "zmq.Context[_Socket]", address: str) -> None:
        self.address = address
        self._key, secret = zmq.curve_keypair()
        self._child_key, self._child_secret = zmq.curve_keypair()
        with contextlib.ExitStack() as on_failure:
            self.gate = on_failure.enter_context(context.socket(zmq.REP))
            self.gate.bind(_AUTHENTICATION)
            self.socket = on_failure.enter_context(_tcp_socket(context, zmq.ROUTER, address))
            self.socket.curve_server = True
            self.socket.curve_secretkey = secret
            self.socket.router_mandatory = True  # Sending to a child that is not connected raises.
            self.socket.router_handover = True  # A child's new connection replaces its dead one.
            self.socket.bind(_endpoint(address, "*"))
            on_failure.pop_all()
        self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def invitation(self, round_: int) -> Invitation:
        keys = self._key, self._child_key, self._child_secret
        return Invitation(round_, socket.gethostname(), self.address, self.port, *keys)

    def admit_children(self) -> None:
        """Answer ZeroMQ's questions on new clients. Its RFC 27 defines the frames."""
        while self.gate.poll(0):
            version, request, *_, client_key = self.gate.recv_multipart(zmq.NOBLOCK)
            status = b"200" if z85.encode(client_key) == self._child_key else b"400"
            self.gate.send_multipart([version, request, status, b"", b"", b""])


class _Caller:
    """A child's socket to its parent."""

    def __init__(self, context: "zmq.Context[_Socket]", rank: int, parent: int, invitation: Invitation) -> None:
        self.parent = parent
        self.round = invitation.round
        self.socket = _tcp_socket(context, zmq.DEALER, invitation.address)
        self.socket.routing_id = b"%d" % rank
        self.socket.curve_serverkey = invitation.parent_key
        self.socket.curve_publickey = invitation.child_key
        self.socket.curve_secretkey = invitation.child_secret
        self.socket.immediate = True  # Sending raises while there is no connection.
        self.socket.probe_router = True  # Each new connection begins with a ping.
        self.socket.connect_timeout = _DEAD_CONNECTION_MS
        self.socket.reconnect_ivl_max = _LONGEST_RETRY_PAUSE_MS
        self.socket.connect(_endpoint(invitation.address, str(invitation.port)))


def _tcp_socket(context: "zmq.Context[_Socket]", kind: int, address: str) -> _Socket:
    made = context.socket(kind)
    made.ipv6 = ":" in address
    made.tcp_maxrt = _DEAD_CONNECTION_MS
    return made


def _endpoint(address: str, port: str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def _packets_at(source: _Socket) -> list[list[bytes]]:
    """All that have arrived."""
    packets = []
    with contextlib.suppress(zmq.Again):
        while True:
            packets.append(source.recv_multipart(zmq.NOBLOCK))
    return packets


def _address_towards(store_address: tuple[str, int] | None) -> str:
    """This host's address on the interface by which it reaches the store: all ranks are known to share that network."""
    if store_address is None:
        raise OSError("the group's store is no TCPStore, so the job's network is not known")
    problem = OSError()
    for family, kind, _, _, address in socket.getaddrinfo(*store_address, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # This sends nothing: it only chooses the route.
                return str(probe.getsockname()[0])
        except OSError as error:
            problem = error
    raise problem
