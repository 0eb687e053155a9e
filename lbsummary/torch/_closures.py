"""Tells when an optimizer has run its closure, before which the step's gradients may not exist."""

from collections.abc import Callable
from typing import Any

from torch import nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Followed:
    """Some optimizers give their closure arguments, or read its attributes."""

    def __init__(self, closure: Callable[..., Any], follow: Callable[[], None]) -> None:
        self.__wrapped__, self._follow = closure, follow

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        loss = self.__wrapped__(*arguments, **options)
        self._follow()
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def with_closure_followed(arguments: Any, options: Any, follow: Callable[[], None]) -> Arguments | None:
    """The arguments of an optimizer's step(), of which the first is the optimizer; None if they hold no closure."""
    closure = options.get("closure", next(iter(arguments[1:]), None))
    if not callable(closure) or isinstance(closure, nn.Module):
        return None
    if "closure" in options:
        return arguments, options | {"closure": _Followed(closure, follow)}
    return (arguments[0], _Followed(closure, follow), *arguments[2:]), options
