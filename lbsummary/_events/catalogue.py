"""Which tag in the file each series is written under."""

from .._base.notices import Notices


class Series(dict[str, str]):
    """All that one call writes for one tag: each suffix, and its tag in the file."""

    def __init__(self, catalogue: "Catalogue", call: str, tag: str) -> None:
        self._catalogue, self._call, self._tag = catalogue, call, tag
        self.last_step: int | None = None

    def __missing__(self, suffix: str) -> str:
        written = self[suffix] = self._catalogue.claim(self._call, self._tag + suffix)
        return written


class Catalogue(dict[tuple[str, str], Series]):
    """By call and tag. A tag in the file belongs to whoever asks first: two kinds under one tag break TensorBoard."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._owners: dict[str, str] = {}

    def __missing__(self, key: tuple[str, str]) -> Series:
        series = self[key] = Series(self, *key)
        return series

    def claim(self, call: str, wanted: str) -> str:
        """The wanted tag if it is free, else one that is."""
        tag = wanted
        while tag in self._owners:
            tag += "/" + call
        self._owners[tag] = call
        if tag != wanted:
            self._notices.warn(
                f"tag '{wanted}' is used by two calls ({self._owners[wanted]} and {call}); "
                f"the second is written as '{tag}'"
            )
        return tag
