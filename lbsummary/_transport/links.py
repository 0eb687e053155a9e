"""Links: ZeroMQ connections between a rank and its children. Importing this module needs pyzmq.

ZeroMQ connects, frames and encrypts on a thread of its own, and connects again after a break. It loses what was under
way at the break, and does not say so.

Its CURVE handshake also keeps strangers out. A client can complete it only with the parent's key, which the handshake
never sends, and which the parent tells only to its children.
"""

import contextlib
import ipaddress
import marshal
import math
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, cast

import zmq

_TIME_TO_CONNECT = 30.0  # After which a child complains. It goes on trying.
_DEAD_CONNECTION_MS = 10_000  # TCP by itself would retry for a quarter of an hour, at ever longer pauses.
_LONGEST_RETRY_PAUSE_MS = 5_000
_LINGER_MS = 200  # For the last packets to leave.
_READABLE = int(zmq.POLLIN)

_Socket: TypeAlias = "zmq.Socket[bytes]"


class _Invitation(NamedTuple):
    """Where a parent listens, and the key that admits a child."""

    host_name: str
    address: str
    port: int
    key: bytes


class Links:
    """One rank's sockets: one to its parent, and one for all its children. One thread at a time may use them."""

    def __init__(self, rank: int, store_address: tuple[str, int] | None, complain: Callable[[str], None]) -> None:
        """Raises OSError if the job's network is not known."""
        self._rank = rank
        self._complain = complain
        self._address = _address_towards(store_address)  # Now, as later a slow name server would hold up a round.
        self._context = zmq.Context()
        self._context.linger = _LINGER_MS
        self._to_children: _Socket | None = None
        self._invitation: _Invitation | None = None
        self._to_parent: _Socket | None = None
        self._parent: int | None = None
        self._complain_at = math.inf  # Set until the parent has been reached.

    def invitation(self) -> bytes | None:
        """What a child needs for `call`, or None if this rank cannot listen. The first use opens the port."""
        if self._invitation is None:
            try:
                self._invitation = self._listen()
            except zmq.ZMQError as error:
                self._complain(f"rank {self._rank} cannot listen for other ranks ({error})")
                return None
        return marshal.dumps(tuple(self._invitation))

    def call(self, parent: int, invitation: bytes) -> None:
        """Begin to connect to a parent. Hang up on the former one first."""
        place = _Invitation(*marshal.loads(invitation))
        problem = f"rank {self._rank} cannot connect to rank {parent}"
        if ipaddress.ip_address(place.address).is_loopback and place.host_name != socket.gethostname():
            self._complain(
                f"{problem}, because on {place.host_name} the name of the store's host stands for the loopback address "
                f"{place.address}. Give torchrun that host's IP address: as --master-addr, or with "
                "--rdzv-backend=c10d as each host's --local-addr"
            )
            return
        try:
            self._to_parent = self._connect(place)
        except zmq.ZMQError as error:
            self._complain(f"{problem} ({error})")
            return
        self._parent = parent
        self._complain_at = time.monotonic() + _TIME_TO_CONNECT

    def check_call(self) -> None:
        """Complain, once, if the parent has not been reached in time."""
        if self._to_parent is None:
            return
        if self._to_parent.poll(0, zmq.POLLOUT):
            self._complain_at = math.inf
        elif time.monotonic() > self._complain_at:
            self._complain_at = math.inf
            self._complain(
                f"rank {self._rank} has not reached rank {self._parent} at "
                f"{self._to_parent.getsockopt_string(zmq.LAST_ENDPOINT)} within {_TIME_TO_CONNECT:g} s. A firewall may "
                "be in the way"
            )

    def hang_up(self) -> None:
        if self._to_parent is not None:
            self._to_parent.close()
        self._to_parent = self._parent = None

    def send(self, rank: int, packet: bytes) -> bool:
        """Whether a connection to that rank has taken the packet. It may still be lost."""
        try:
            if self._to_parent is not None and rank == self._parent:
                self._to_parent.send(packet, zmq.NOBLOCK)
            elif self._to_children is not None:
                self._to_children.send_multipart([b"%d" % rank, packet], zmq.NOBLOCK)
            else:
                return False
        except zmq.ZMQError:
            return False
        return True

    def receive(self) -> Iterator[tuple[int, bytes]]:
        """The packets that have arrived, each with its sender."""
        for child, packet in _arrivals_at(self._to_children):
            yield int(child), packet
        for (packet,) in _arrivals_at(self._to_parent):
            assert self._parent is not None
            yield self._parent, packet

    def close(self) -> None:
        self._context.destroy()
        self._to_children = self._to_parent = None

    def _listen(self) -> _Invitation:
        key, secret = zmq.curve_keypair()
        with self._new_socket(zmq.ROUTER, self._address) as listener:
            listener.curve_server = True
            listener.curve_secretkey = secret
            listener.router_mandatory = True  # Sending to a rank that is not connected raises.
            listener.router_handover = True  # A child's new connection replaces its dead one.
            listener.bind(_endpoint(self._address, "*"))
        self._to_children = listener
        port = int(listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        return _Invitation(socket.gethostname(), self._address, port, key)

    def _connect(self, place: _Invitation) -> _Socket:
        with self._new_socket(zmq.DEALER, place.address) as caller:
            caller.routing_id = b"%d" % self._rank
            caller.curve_serverkey = place.key
            caller.curve_publickey, caller.curve_secretkey = zmq.curve_keypair()
            caller.immediate = True  # Sending raises while there is no connection.
            caller.connect_timeout = _DEAD_CONNECTION_MS
            caller.reconnect_ivl_max = _LONGEST_RETRY_PAUSE_MS
            caller.connect(_endpoint(place.address, str(place.port)))
        return caller

    @contextlib.contextmanager
    def _new_socket(self, kind: int, address: str) -> Iterator[_Socket]:
        """It is closed if the block fails."""
        made = self._context.socket(kind)
        try:
            made.ipv6 = ":" in address
            made.tcp_maxrt = _DEAD_CONNECTION_MS
            yield made
        except zmq.ZMQError:
            made.close()
            raise


def _endpoint(address: str, port: str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def _arrivals_at(source: "_Socket | None") -> Iterator[list[bytes]]:
    if source is None:
        return
    while cast(int, source.getsockopt(zmq.EVENTS)) & _READABLE:  # Cheaper than poll(), or a recv() that raises.
        yield source.recv_multipart(zmq.NOBLOCK)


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
