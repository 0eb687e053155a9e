"""What the exchange needs from a network. No method ever waits for another rank."""

from collections.abc import Callable, Collection


class Transport:
    """A carrier of bytes between ranks, in order for each pair of them. This base class is a single process's."""

    rank = 0
    size = 1
    uses_mpi = False
    thread_problem = ""  # Why only the user's own thread may use it, if that is so.
    broken = False  # Whether nothing more can be carried.
    warning = ""  # What the user should know, though messages get through.

    @property
    def wakes(self) -> bool:
        """Whether it calls `wake` whenever a message arrives. Otherwise it must be polled often."""
        return True

    def start(self, wake: Callable[[], None]) -> None:
        """Call this before anything else. `wake` may be called on any thread."""

    def connect(self) -> bool:
        """Whether the transport is ready. Poll this before sending or receiving."""
        return True

    def link_to(self, parent: int | None, children: Collection[int]) -> None:
        """A hint, after each round: these are this rank's neighbours in the next."""

    def send(self, rank: int, message: bytes) -> None:
        raise ValueError(f"a single process has no rank {rank}")

    def receive(self) -> tuple[int, bytes] | None:
        """The sender and content of a message that has arrived whole."""
        return None

    def busy(self, receiver: int | None = None) -> bool:
        """Whether a message, or one to `receiver`, still needs this process in order to get through."""
        return False

    def trouble(self) -> str:
        """Why messages are not getting through, if that is known."""
        return ""

    def close(self, tidy: bool) -> None:
        """`tidy` says that no other rank will send here again. It may take about a second."""
