"""Which steps get a full record."""

_USUAL_EVERY = 100
_EARLY_RECORDS = (0, 1, 2, 4, 8, 16, 32, 64)  # So a short run has records, and the rules have a past.
_MOST_FURTHER_RECORDS = 8


class Schedule:
    """By default, a record goes on for a few steps until each optimizer has had its turn, as a GAN's two must."""

    def __init__(self, every: int | None) -> None:
        self.first_number: int | None = None  # That of the first step that was written.
        self._every = every
        # An optimizer goes by the name of its first parameter.
        self._in_this_step: set[str] = set()
        self._since_usual: set[str] = set()
        self._awaited: set[str] = set()
        self._further = range(0)  # The steps in which they are.

    def age_at(self, number: int) -> int:
        return 0 if self.first_number is None else number - self.first_number

    def is_usual(self, number: int) -> bool:
        """Whether it is one of the default steps."""
        return number % _USUAL_EVERY == 0 or self.age_at(number) in _EARLY_RECORDS

    def records(self, number: int) -> bool:
        if self._every is not None:
            return number % self._every == 0
        return self.is_usual(number) or (bool(self._awaited) and number in self._further)

    def note_turn(self, optimizer: str) -> None:
        """Only for a model whose ranks are sure to take the same turns, as they must record the same steps."""
        self._in_this_step.add(optimizer)

    def note_end(self, number: int) -> None:
        turns, self._in_this_step = self._in_this_step, set()
        if number not in self._further:
            self._awaited = set()
        if self.is_usual(number):
            self._awaited, self._since_usual = self._awaited | self._since_usual, set()
            self._further = range(number + 1, number + 1 + _MOST_FURTHER_RECORDS)
        self._awaited -= turns
        self._since_usual |= turns
