"""Points those who try tensorboardX's calls on a Summary to the class that has them."""

from typing import Any

_KINDS = """
audio custom_scalars custom_scalars_marginchart custom_scalars_multilinechart embedding figure graph histogram
histogram_raw hparams image image_with_boxes images mesh onnx_graph openvino_graph pr_curve pr_curve_raw scalar scalars
tensor text video
"""
_CALLS = [f"add_{kind}" for kind in _KINDS.split()]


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
    for name in _CALLS:
        setattr(owner, name, _Signpost(name))


def is_signpost(owner: type, name: str) -> bool:
    """False once a subclass defines the call."""
    return name in _CALLS and not hasattr(owner, name)
