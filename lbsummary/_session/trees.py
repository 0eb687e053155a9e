"""Finds the leaves of nested dicts, lists and tuples, of dataclasses and of JAX pytrees. JAX is never imported here."""

import array
import dataclasses
import numbers
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._overview.tags import by_number, is_alphabetical

_DEEPEST = 100
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__jax_array__")

_Branches = Iterable[tuple[Any, Any]]


def leaves_of(tree: Any, tag: str) -> dict[str, Any]:
    """The leaves by `tag/path/to/leaf`.

    None and random keys are skipped. So is all else that is no number within a dataclass or a pytree's own class,
    where functions and names are usual. Elsewhere it is likely a mistake, and is left for the caller to refuse.
    """
    leaves: dict[str, Any] = {}

    def visit(node: Any, path: str, depth: int, is_in_object: bool) -> None:
        if (held := _unboxed(node)) is not node:
            node, is_in_object = held, True
        branches = _items(node)
        if branches is None and not _is_number(node):
            branches = _attributes(node)
            is_in_object |= branches is not None
        if branches is not None:
            if depth == _DEEPEST:
                raise ValueError(f"the tree holds itself, or is over {_DEEPEST} levels deep")
            named = [(_text(name), branch) for name, branch in branches]
            if is_alphabetical(name for name, _ in named):
                named.sort(key=lambda item: by_number(item[0]))
            for name, branch in named:
                visit(branch, f"{path}/{name}", depth + 1, is_in_object)
        elif node is not None and not _is_jax_placeholder(node) and (_is_number(node) or not is_in_object):
            if path in leaves:
                raise ValueError(f"two leaves have the path {path[:200]!r}")
            leaves[path] = node

    visit(tree, tag, 0, False)
    return leaves


def _unboxed(node: Any) -> Any:
    """What an NNX variable or a box such as `nn.Partitioned` holds. Neither adds to the path."""
    variable: Any = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    if isinstance(node, variable) and hasattr(variable, "__jax_array__"):
        return node.__jax_array__()
    is_box = isinstance(node, getattr(sys.modules.get("flax.core.meta"), "AxisMetadata", ()))
    return getattr(node, "value", node) if is_box else node  # `unbox()` might move it between devices.


def _items(node: Any) -> _Branches | None:
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    return enumerate(node) if isinstance(node, list | tuple) else None


def _attributes(node: Any) -> _Branches | None:
    """The children of a class that is registered with JAX, or else the fields of a dataclass."""
    if jax := sys.modules.get("jax"):
        children, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
        if all(keys for keys, _ in children):  # JAX gives a leaf back as its own child, with no key.
            return [(tuple(map(_name_in, keys)), child) for keys, child in children]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return None


def _name_in(jax_key: Any) -> Any:
    return next((getattr(jax_key, field) for field in ("name", "key", "idx") if hasattr(jax_key, field)), jax_key)


def _is_number(node: Any) -> bool:
    """Whether it is a number or an array of them. Tracers count, so that they draw their error."""
    if any(hasattr(type(node), protocol) for protocol in _ARRAY_PROTOCOLS):
        return getattr(getattr(node, "dtype", None), "kind", "f") not in "USOMm"
    return isinstance(node, numbers.Number | deque | range | array.array)


def _is_jax_placeholder(node: Any) -> bool:
    """Whether it is a random key, or the empty gradient that JAX gives an integer."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(node, jax.Array | np.ndarray):
        return False
    return bool(node.dtype == jax.dtypes.float0 or jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key))


def _text(name: Any) -> str:
    """One step of a path. A flattened tree, as Flax makes them, has tuples for keys."""
    if isinstance(name, tuple):
        return "/".join(map(_text, name))
    return "".join(name) if isinstance(name, str) else str(name)  # str() would spell out an enum's class.
