"""Non-blocking point-to-point messages on a duplicate of the user's communicator."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from .base import Transport

_PIECE = 2**28  # Open MPI refuses messages of 2 GiB.
_MORE, _LAST = 1, 2  # The tags of a message's pieces.
_THREAD_LEVELS = {MPI.THREAD_SINGLE: "SINGLE", MPI.THREAD_FUNNELED: "FUNNELED", MPI.THREAD_SERIALIZED: "SERIALIZED"}

# Transports that ended in a fault. MPI may still use their buffers, and a late message to a freed communicator could
# surface in the next one that the user creates.
_retired: list["MpiTransport"] = []


class _Sending(NamedTuple):
    """A piece on its way out."""

    request: MPI.Request
    receiver: int
    message: bytes  # Held, as MPI reads from it.


class _Arriving(NamedTuple):
    """A piece on its way in."""

    request: MPI.Request
    buffer: bytearray
    is_last: bool


class MpiTransport(Transport):
    """The transport over MPI. It only posts, probes and tests: collectives cannot be cancelled, and waits spin."""

    uses_mpi = True
    wakes = False

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._comm, self._duplicating = comm.Idup()
        if (level := MPI.Query_thread()) < MPI.THREAD_MULTIPLE:
            self.thread_problem = (
                f"MPI was initialised with MPI_THREAD_{_THREAD_LEVELS[level]}, and background work needs "
                "MPI_THREAD_MULTIPLE. Let mpi4py initialise MPI with its default thread_level, or load an MPI library "
                "that grants that level, or call a waiting flush() on every rank"
            )
        self._status = MPI.Status()
        self._sends: list[_Sending] = []
        self._receives: dict[int, deque[_Arriving]] = {}  # By sender.
        self._pieces: dict[int, list[bytearray]] = {}

    def connect(self) -> bool:
        return self._duplicating.Test()

    def send(self, rank: int, message: bytes) -> None:
        for start in range(0, len(message), _PIECE):
            tag = _MORE if start + _PIECE < len(message) else _LAST
            piece = memoryview(message)[start : start + _PIECE]
            self._sends.append(_Sending(self._comm.Isend([piece, MPI.BYTE], rank, tag), rank, message))

    def receive(self) -> tuple[int, bytes] | None:
        self._forget_sent()
        status = self._status
        while (probed := self._comm.Improbe(status=status)) is not None:
            buffer = bytearray(status.Get_count(MPI.BYTE))
            arriving = _Arriving(probed.Irecv([buffer, MPI.BYTE]), buffer, is_last=status.Get_tag() == _LAST)
            self._receives.setdefault(status.Get_source(), deque()).append(arriving)
        for source, queue in self._receives.items():
            while queue and queue[0].request.Test():
                arrived = queue.popleft()
                self._pieces.setdefault(source, []).append(arrived.buffer)
                if arrived.is_last:
                    if not queue:
                        del self._receives[source]
                    return source, b"".join(self._pieces.pop(source))
        return None

    def busy(self, receiver: int | None = None) -> bool:
        self._forget_sent()
        if receiver is not None:
            return any(send.receiver == receiver for send in self._sends)
        return bool(self._sends or self._receives)

    def close(self, tidy: bool) -> None:
        if tidy and not self.busy():
            with contextlib.suppress(MPI.Exception):  # MPICH objects to a message that came in at the last moment.
                self._comm.Free()
        else:
            _retired.append(self)

    def _forget_sent(self) -> None:
        if self._sends:
            self._sends = [send for send in self._sends if not send.request.Test()]


def call_before_finalize(callback: Callable[[], None]) -> None:
    """MPI_Finalize first deletes the attributes of COMM_SELF, while everything still works."""

    def on_delete(*_: Any) -> None:
        callback()

    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=on_delete), None)
