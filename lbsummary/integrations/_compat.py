"""The trainers' versions and package names, and each private name that is used, with what is lost if it is gone."""

import importlib
import operator
import re
import sys
from typing import Any, NamedTuple

from .._base.notices import warn_now

OLDEST_LIGHTNING, OLDEST_TRANSFORMERS = "2.0", "4.46"
_missed: set[str] = set()


def require(name: str, version: str, oldest: str) -> None:
    """Refuse a version of a trainer that is too old."""
    if [*map(int, re.findall(r"\d+", version))] < [*map(int, oldest.split("."))]:
        raise ImportError(f"lbsummary needs {name} {oldest} or later, and found {version}")


def lightning_packages() -> list[Any]:
    """Lightning comes under two names, each with classes of its own. A script may yet import either one."""
    packages, errors = [], []
    for name in sorted(["lightning.pytorch", "pytorch_lightning"], key=lambda name: name not in sys.modules):
        is_in_use = name in sys.modules
        try:
            package = importlib.import_module(name)
            require(name, package.__version__, OLDEST_LIGHTNING)
            packages.append(package)
        except Exception as error:  # A leftover that no longer imports must not keep the other from being used.
            if is_in_use:
                raise
            errors.append(f"{name}: {error}")
    if not packages:
        raise ImportError(f"neither package of Lightning can be used ({'; '.join(errors)})")
    return packages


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
RESULTS = Private("Trainer", "_results", "each metric is the plain mean over the ranks: log with sync_dist=True")
EPOCH_VALUE = Private("metric", "_computed", "an epoch's mean weighs all ranks alike: log with sync_dist=True")
TAG_PREFIX = Private("TensorBoardLogger", "_prefix", "prefix= is ignored")
WRITER_OPTIONS = Private("TensorBoardLogger", "_kwargs", "keywords for the SummaryWriter are ignored")

# Transformers
_STAYS_OPEN = "an exception outside training_step may leave the log open until the exit"
RUN_EPOCH = Private("Trainer", "_run_epoch", _STAYS_OPEN)
LOG_SAVE_EVALUATE = Private("Trainer", "_maybe_log_save_evaluate", _STAYS_OPEN)
CALLBACK_STATES = Private(
    "TrainerState", "stateful_callbacks", "a resumed run gets a new folder unless it has a logdir"
)


def shifts_labels(trainer: Any) -> bool:
    """Whether the Trainer leaves each text's first label out of its count. Older ones lack the attribute."""
    return bool(getattr(trainer, "_loss_shifts_labels", False))
