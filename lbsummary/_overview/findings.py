"""What the rules find."""

from dataclasses import dataclass
from typing import NamedTuple

from .tags import Tensor

DEAD, VANISHING, EXPLODING, NONFINITE = "dead", "vanishing", "exploding", "nonfinite"


class Anomaly(NamedTuple):
    """Where and when something went wrong, not where it spread to.

    `step` is the first recorded step that shows it. `name` is the tensor's tag, such as "activations/blocks.7.relu".
    `kind` is "dead", "vanishing", "exploding" or "nonfinite".
    """

    step: int
    name: str
    kind: str


@dataclass(frozen=True)
class Finding:
    """An anomaly, with its evidence."""

    step: int
    kind: str
    tag: str
    tensor: Tensor | None = None  # None for a tag that is not a layer's.
    decades: float = 0.0  # How far the level is from the usual one.
    others: int = 0  # Tensors that went the same way with it, or soon after.
    sudden: bool = True  # Whether it happened between two records.
    has_inf: bool = False

    @property
    def anomaly(self) -> Anomaly:
        return Anomaly(self.step, self.tag, self.kind)

    @property
    def evidence(self) -> str:
        factor = 10 ** min(abs(self.decades), 300)
        size = f"{float(f'{factor:.2g}'):,.0f}" if factor < 1e6 else f"{factor:.0e}"
        text = {
            DEAD: "all zeros",
            VANISHING: f"1/{size} of its usual size",
            EXPLODING: f"{size} times its usual size",
            NONFINITE: "NaN or Inf",
        }[self.kind]
        return text + (f", and {self.others:,} more" if self.others else "")
