"""The leaves of nested dicts, lists and tuples."""

from collections.abc import Iterable, Mapping
from typing import Any

_DEEPEST = 100


def leaves_of(tree: Any, tag: str) -> dict[str, Any]:
    """By `tag/path/to/leaf`. None is no leaf."""
    leaves: dict[str, Any] = {}

    def visit(node: Any, path: str, depth: int) -> None:
        branches = _branches(node)
        if branches is not None:
            if depth == _DEEPEST:
                raise ValueError(f"the tree holds itself, or is over {_DEEPEST} levels deep")
            for name, branch in branches:
                visit(branch, f"{path}/{_text(name)}", depth + 1)
        elif node is not None:
            if path in leaves:
                raise ValueError(f"two leaves have the path {path[:200]!r}")
            leaves[path] = node

    visit(tree, tag, 0)
    return leaves


def _branches(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    return enumerate(node) if isinstance(node, list | tuple) else None


def _text(name: Any) -> str:
    """A flattened tree, as Flax makes them, has tuples for keys."""
    if isinstance(name, tuple):
        return "/".join(map(_text, name))
    return "".join(name) if isinstance(name, str) else str(name)  # str() would spell out an enum's class.
