"""The state that all inspectors share."""

from __future__ import annotations

import threading
from collections import Counter

_lock = threading.Lock()


class InspectorManager:
    """Visit counters and skip-all switches of every TensorInspector. There is one, and it is thread-safe.

    Attributes:
        interactive_print_skip_all: `interactive_print` no longer prompts.
        check_value_skip_all: `check_value` no longer prompts. It still returns the coordinates.
        interactive_print_tag_counter, check_value_tag_counter, dump_to_file_tag_counter: Visits by tag.
    """

    interactive_print_skip_all: bool
    check_value_skip_all: bool
    interactive_print_tag_counter: Counter[str]
    check_value_tag_counter: Counter[str]
    dump_to_file_tag_counter: Counter[str]
    _instance: InspectorManager | None = None

    def __new__(cls) -> InspectorManager:
        with _lock:
            if cls._instance is None:
                cls._instance = super().__new__(cls)
                cls._instance._clear()
            return cls._instance

    @classmethod
    def get(cls) -> InspectorManager:
        """The one instance."""
        return cls()

    def reset(self) -> None:
        """Forget all visits, and prompt again."""
        with _lock:
            self._clear()

    def _clear(self) -> None:
        self.interactive_print_skip_all = self.check_value_skip_all = False
        self.interactive_print_tag_counter = Counter()
        self.check_value_tag_counter = Counter()
        self.dump_to_file_tag_counter = Counter()


def count_visit(counter: Counter[str], tag: str) -> int:
    if not isinstance(tag, str):
        raise TypeError(f"a tag must be a string, not {type(tag).__name__}")
    with _lock:
        counter[tag] += 1
        return counter[tag]
