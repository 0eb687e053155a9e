"""The rules for anomalies. Each is one function or class, whose docstring states it. A new one is a row here."""

from collections.abc import Callable, Iterator, Mapping

from ..family import Family, Frame
from ..findings import EXPLODING, NONFINITE, VANISHING, Finding
from ..tags import ACTIVATIONS, ATTENTION, GRADIENTS, TENSORS, WEIGHTS
from . import idle, sizes

# Those that look at each record: the kind, the families, and the function that yields the tensors that stand out.
RECORD_RULES: tuple[tuple[str, tuple[str, ...], Callable[[Family, Frame], Iterator[sizes.Outlier]]], ...] = (
    (NONFINITE, (WEIGHTS, ACTIVATIONS, GRADIENTS, TENSORS), sizes.nonfinite),
    (EXPLODING, (ACTIVATIONS, GRADIENTS), sizes.jumped),
    (EXPLODING, (ACTIVATIONS,), sizes.outgrew_training),
    (EXPLODING, (ATTENTION,), sizes.saturates_attention),
    (EXPLODING, (WEIGHTS,), sizes.outgrew_other_weights),
    (EXPLODING, (TENSORS,), sizes.grows_exponentially),
    (EXPLODING, (TENSORS,), sizes.leapt),
    (VANISHING, (ACTIVATIONS, GRADIENTS), sizes.collapsed),
)
# Those that look at how the families of one prefix stand now. What they no longer find is no longer listed.
STATE_RULES: tuple[Callable[[Mapping[str, Family]], Iterator[Finding]], ...] = (
    idle.dead_activations,
    idle.dead_gradients,
    idle.stuck_weights,
)
