"""Points those who try tensorboardX's calls on a Summary to the class that has them."""

from typing import Any

_USUAL_CALLS = (
    "add_scalar",
    "add_scalars",
    "add_histogram",
    "add_image",
    "add_images",
    "add_text",
    "add_figure",
    "add_graph",
    "add_embedding",
    "add_hparams",
)


class _Signpost:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError(
            f"{owner.__name__!r} object has no attribute {self._name!r}. For the `add_*` calls of tensorboardX and "
            "torch, use lbsummary.SummaryWriter"
        )


def put_signposts(owner: type) -> None:
    """A `__getattr__` would do too, but it slows down the look-up of every other attribute."""
    for name in _USUAL_CALLS:
        setattr(owner, name, _Signpost(name))


def is_signpost(owner: type, name: str) -> bool:
    """False once a subclass defines the call."""
    return name in _USUAL_CALLS and not hasattr(owner, name)
