"""What the exchange needs from a network. No method ever waits for another rank."""


class Transport:
    """Carries bytes between ranks, in order for each pair of them. As it stands, it is that of a single process."""

    rank = 0
    size = 1
    uses_mpi = False
    longest_nap = 0.001  # Seconds between two polls, at most.
    broken = ""  # Why nothing more can be carried, once that is so.

    def connect(self) -> bool:
        """Whether the link is ready. Poll this before anything else."""
        return True

    def send(self, rank: int, message: bytes) -> None:
        raise ValueError(f"a single process has no rank {rank}")

    def receive(self) -> tuple[int, bytes] | None:
        """The sender and content of a message that has arrived whole."""
        return None

    def busy(self) -> bool:
        """Whether a message still needs this process in order to get through."""
        return False

    def close(self, tidy: bool) -> None:
        """`tidy` says that no other rank will send here again."""
