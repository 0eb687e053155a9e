"""Every private name of the trainers that is used, each with what is lost if a release drops it."""

import operator
from typing import Any, NamedTuple

from .._base.notices import warn_now

_missed: set[str] = set()


class Private(NamedTuple):
    """An attribute that its library does not promise to keep."""

    owner: str  # The class that has it, for the warning.
    path: str
    loss: str

    def of(self, owner: Any, fallback: Any = None) -> Any:
        """Its value, or else `fallback` and one warning."""
        try:
            return operator.attrgetter(self.path)(owner)
        except AttributeError:
            if self.path not in _missed:
                _missed.add(self.path)
                warn_now(f"this version's {self.owner} has no {self.path}, so {self.loss}")
            return fallback


# Lightning
LOGGER_STEP = Private(
    "Trainer",
    "fit_loop.epoch_loop._batches_that_stepped",
    "the model is watched at global_step, and a resumed run hides no earlier points",
)
BATCHES_BEGUN = Private(
    "Trainer",
    "fit_loop.epoch_loop.batch_progress.total.ready",
    "a resumed run with manual optimisation hides no earlier points",
)
TAG_PREFIX = Private("TensorBoardLogger", "_prefix", "prefix= is ignored")
WRITER_OPTIONS = Private("TensorBoardLogger", "_kwargs", "keywords for the SummaryWriter are ignored")

# Transformers
RUN_EPOCH = Private("Trainer", "_run_epoch", "an exception outside training_step leaves the log open until the exit")
CALLBACK_STATES = Private(
    "TrainerState", "stateful_callbacks", "a resumed run gets a new folder unless it has a logdir"
)


def unscales_by_itself(optimizer: Any) -> bool:
    """Whether a gradient scaler leaves the unscaling to this optimizer. Most optimizers lack the attribute."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))
