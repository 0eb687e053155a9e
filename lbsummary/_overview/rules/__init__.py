"""The rules for anomalies. Each kind has a module, whose docstrings state its rule. Their numbers are in `thresholds`.

A new rule is a `Rule` that is listed here.
"""

from .base import Rule
from .blowup import BlowUps
from .dead import Deaths
from .diverged import Divergences
from .exploding import Explosions
from .nonfinite import NonFiniteRecords, NonFiniteSigns
from .reported import Reports
from .same_data import SameData
from .spike import Spikes
from .straggler import Stragglers
from .stuck import Standstills
from .vanishing import Collapses

RULES: tuple[type[Rule], ...] = (
    NonFiniteRecords,
    NonFiniteSigns,
    Divergences,
    SameData,
    Reports,
    Explosions,
    Collapses,
    Deaths,
    Standstills,
    BlowUps,
    Spikes,
    Stragglers,
)

__all__ = ["RULES", "Rule"]
