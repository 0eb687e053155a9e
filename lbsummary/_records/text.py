"""The record of text."""

import re
from dataclasses import dataclass

from .base import OVERHEAD, Canvas, Chosen, Key


@dataclass(slots=True)
class Text(Chosen):
    """One rank's text, as Markdown in UTF-8."""

    markdown: bytes

    def footprint(self) -> int:
        return OVERHEAD + len(self.markdown)

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.text("", self.markdown)


def fenced(text: bytes) -> bytes:
    """TensorBoard renders all text as Markdown, so literal text goes into a fence that it cannot close."""
    fence = b"`" * (max((len(run[0]) for run in re.finditer(b"```+", text)), default=2) + 1)
    return b"\n".join((fence, text, fence))
