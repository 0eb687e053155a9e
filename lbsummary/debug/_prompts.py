"""The inspectors' prompts, which never wait for a line that cannot come, and the state that all inspectors share."""

from __future__ import annotations

import os
import select
import threading
from collections import Counter
from collections.abc import Iterator

from .._base.launcher import place_in_job

_lock = threading.Lock()
_one_prompt_at_a_time = threading.RLock()
_PATIENCE = 60.0  # In seconds.
_has_given_up = False


class InspectorManager:
    """The holder of all TensorInspectors' visit counters and skip-all switches. There is one, and it is thread-safe.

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


def commands(title: str, menu: str, skip_switch: str) -> Iterator[str]:
    """The user's commands, up to `b`, `s` or the end of input."""
    manager = InspectorManager.get()
    rank, _ = place_in_job()
    with _one_prompt_at_a_time:
        if getattr(manager, skip_switch) or rank != 0:
            return
        print(title)
        while (line := _ask(f"({menu}) > ")) is not None:
            command = line.strip().lower()
            if command == "s":
                setattr(manager, skip_switch, True)
            if command in ("b", "s"):
                return
            if command:
                yield command
        print()


def _ask(prompt: str) -> str | None:
    """None at the end of input."""
    try:
        # Open MPI passes its input on to rank 0, but not the end of it. So a batch job would wait for ever.
        if "OMPI_COMM_WORLD_RANK" in os.environ:
            print(prompt, end="", flush=True)
            return _read_line_in_time()
        return input(prompt)
    except (EOFError, OSError, RuntimeError, ValueError):  # Also an input that is closed, or was never there.
        return None


def _read_line_in_time() -> str | None:
    """None if no line comes. After that, later prompts take only what is typed already."""
    global _has_given_up
    line = b""
    while not line.endswith(b"\n"):
        is_readable, _, _ = select.select([0], [], [], 0 if _has_given_up else _PATIENCE)
        _has_given_up = not is_readable
        # Byte by byte, as select() does not see what a buffer has read ahead.
        byte = os.read(0, 1) if is_readable else b""
        if not byte:
            break
        line += byte
    return line.decode(errors="replace") or None
