"""The logger and the callback for PyTorch Lightning."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from fsspec.core import url_to_fs

from .._base.display import printable
from .._base.notices import warn_now
from .._base.urls import public_location
from .._dropin import SummaryWriter, inputs
from .._dropin.handle import When
from .._records.dropin import Reduced
from . import _compat
from ._reductions import Reduction, reductions_in
from ._watching import Watching
from ._writer import StageWriter

try:  # The class of a TensorBoardLogger's `experiment`.
    from torch.utils.tensorboard import SummaryWriter as UsualWriter
except ImportError:
    from tensorboardX import SummaryWriter as UsualWriter  # type: ignore[no-redef]

_PACKAGES = _compat.lightning_packages()
if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.loggers import TensorBoardLogger
else:  # Each package's Trainer takes only what is derived from its own classes.
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})
    TensorBoardLogger = _PACKAGES[0].loggers.TensorBoardLogger

__all__ = ["SummaryLogger", "WatchCallback"]

_OWN_STEPS = "own_steps.txt"
_OWN_STEPS_TEXT = b"Some tags of this run count other steps than the trainer's, so resuming it hides no points.\n"
_NO_TRAINER = (
    "without a Trainer, the ranks of a SummaryLogger cannot meet, so it writes rank 0's metrics, under rank0/. Under "
    'Fabric, log to SummaryWriter(logdir, comm="world") for the mean over the ranks'
)
_NO_SECRETS = (
    "Lightning copies a logger's save_dir into its checkpoints and messages, so take the credentials and the query "
    "out of '{}'. Give them through the driver's variables or fsspec's configuration"
)


class _LoggerWriter(StageWriter, UsualWriter):  # type: ignore[misc]
    """A writer that leaves a note in its folder if a point lies beyond the trainer's step, as one by samples does.

    TensorBoard can forget only all tags from one step on, which on resuming would hide that tag's earlier curve.
    It uses nothing of the usual writer, but much code logs images only if `isinstance` finds that.
    """

    _trainer_step = math.inf  # That of the batch under way, or of the last one. It is infinite outside training.
    _has_own_steps = False

    def _when(self, step: Any, walltime: Any) -> When:
        when = super()._when(step, walltime)
        if when[0] > self._trainer_step and not self._has_own_steps and self._is_rank_0():
            self._has_own_steps = True
            try:
                system, folder = url_to_fs(self._handle.settings.folder)
                system.pipe_file(f"{folder}/{_OWN_STEPS}", _OWN_STEPS_TEXT)
            except Exception as error:  # Each storage driver has errors of its own.
                warn_now(f"cannot write {_OWN_STEPS} ({error!r}), so resuming this run may hide some of its points")
        return when

    def _add_reduced(self, tag: str, value: float, step: int | None, reduction: Reduction) -> None:
        if (recorder := self._handle.recorder()) is not None:
            at, wall_time = self._when(step, None)
            record = Reduced.of_metric(wall_time, recorder.rank, value, *reduction)
            self._handle.add("scalar", inputs.tag_of(tag), at, record, record.footprint())


class SummaryLogger(TensorBoardLogger):
    """A TensorBoardLogger, with the same arguments and folders, whose metrics are those of all ranks.

    Other keywords, such as `flush_secs` and `append`, go to the SummaryWriter.
    """

    _writer: _LoggerWriter | None = None
    _has_saved = False
    _trainer: weakref.ref[Trainer] | None = None
    _knows_trainer = _has_warned = _has_warned_of_nan = False
    _logs_hyperparams = _hides_placeholder = False

    @functools.wraps(TensorBoardLogger.__init__)  # type: ignore[misc]  # LightningCLI reads its signature.
    def __init__(self, save_dir: Any, *arguments: Any, **options: Any) -> None:
        if (public := public_location(os.fspath(save_dir))) != os.fspath(save_dir):
            raise ValueError(_NO_SECRETS.format(printable(public)))
        super().__init__(save_dir, *arguments, **options)

    @property
    def experiment(self) -> SummaryWriter:  # type: ignore[override]
        """A SummaryWriter of all ranks while a stage runs. Before and after, only rank 0's writes."""
        # A Trainer reads this on every rank as it sets up, and need not show itself to its logger in any other way.
        if (caller := sys._getframe(1)).f_code.co_name == "_call_setup_hook" and "trainer" in caller.f_locals:
            self._follow(caller.f_locals["trainer"])
        return self._stage_writer()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """A metric of `self.log` is what `sync_dist=True` would give. Never waits for another rank or for the disk."""
        writer, prefix = self._stage_writer(), _compat.TAG_PREFIX.of(self, "")
        trainer = self._trainer and self._trainer()
        reductions = reductions_in(trainer) if trainer and writer._joined and trainer.world_size > 1 else {}
        is_part = not (self._knows_trainer or self._logs_hyperparams) and _has_other_ranks()
        if is_part:
            self._warn_of_parts(metrics, step)
        for name, value in metrics.items():
            tag = f"{prefix}{self.LOGGER_JOIN_CHAR}{name}" if prefix else name
            if is_part:
                tag = f"rank0/{tag}"
            if isinstance(value, Mapping):
                writer.add_scalars(tag, value, step)
            elif name in reductions:
                writer._add_reduced(tag, float(value), step, reductions[name])
            elif not self._hides_placeholder:
                writer.add_scalar(tag, value, step)

    def log_hyperparams(self, params: Any, metrics: dict[str, Any] | None = None, step: int | None = None) -> None:
        """Rank 0's, for the HParams tab and `hparams.yaml`."""
        # Each stage logs a placeholder for hp_metric at step 0, at which TensorBoard would forget its real points.
        self._hides_placeholder = metrics is None and self._has_file(self.NAME_HPARAMS_FILE)
        self._logs_hyperparams = True
        options = {} if step is None else {"step": step}  # Older versions have no step.
        try:
            super().log_hyperparams(params, metrics, **options)
        finally:
            self._logs_hyperparams = self._hides_placeholder = False

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Also a call from which a logger can learn its Trainer."""
        with contextlib.suppress(AttributeError, RuntimeError):  # The model has no Trainer.
            self._follow(model.trainer)
        super().log_graph(model, input_array)

    def save(self) -> None:
        """Writes `hparams.yaml` once. Lightning calls this after each metric, on some ranks or on all."""
        if not self._has_saved:
            self._has_saved = True
            super().save()

    def finalize(self, status: str) -> None:
        """On rank 0, all is written when this returns. After a failure it waits only for seconds."""
        if status == "finished" and self._writer is not None and self._writer._joined:
            self._writer._hurry()  # Slurm's signal has come, and training goes on until the job is ended.
            return
        self._has_saved = False
        if self._writer is not None:
            self._writer._trainer_step = math.inf
        if status in ("success", "finished"):
            self.save()
            self._stage_writer()._leave()
        elif self._writer is not None:
            self._writer._leave(sys.exc_info()[1] or RuntimeError(f"the trainer's status is {status!r}"))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_writer": None, "_trainer": None}

    def _stage_writer(self) -> _LoggerWriter:
        if self._writer is None:
            self._writer = _LoggerWriter(self.log_dir, **_compat.WRITER_OPTIONS.of(self, {}))
        self._writer._place(_PACKAGES[0].utilities.rank_zero_only.rank)
        return self._writer

    def _warn_of_parts(self, metrics: Mapping[str, Any], step: int | None) -> None:
        rank = self._stage_writer()._handle.rank
        if rank == 0:
            if not self._has_warned:
                self._has_warned = True
                warn_now(_NO_TRAINER)
            return
        for name, value in metrics.items():
            if isinstance(value, float) and not math.isfinite(value) and not self._has_warned_of_nan:
                self._has_warned_of_nan = True
                warn_now(f"'{name}' is {value} at step {step} on rank {rank}, which the log lacks: {_NO_TRAINER}")

    def _has_file(self, name: str) -> bool:
        system, path = url_to_fs(os.path.join(self.log_dir, name))
        return bool(system.isfile(path))

    def _follow(self, trainer: Any) -> None:
        self._knows_trainer, self._trainer = True, weakref.ref(trainer)
        if not any(isinstance(known, _Stages) and known.logger is self for known in trainer.callbacks):
            trainer.callbacks = [_Stages(self), *trainer.callbacks]  # A new list, as Lightning may be going through it.


for _package in _PACKAGES[1:]:  # Two loggers' constructors cannot be inherited together.
    _package.loggers.TensorBoardLogger.register(SummaryLogger)


class _Stages(Callback):
    """The logger's own callback. Only when all ranks begin a stage can they open the log together."""

    def __init__(self, logger: SummaryLogger) -> None:
        self.logger = logger

    def on_train_start(self, trainer: Trainer, _module: LightningModule) -> None:
        # A finder's own checkpoint is at step 0, where TensorBoard would also forget the hyperparameters.
        first_step = None if trainer.ckpt_path is None else _first_step(trainer) or None
        may_hide = first_step and trainer.is_global_zero and not self.logger._has_file(_OWN_STEPS)
        self._join(trainer, first_step if may_hide else None)
        self.logger._stage_writer()._trainer_step = first_step or _logger_step(trainer)

    def on_train_epoch_start(self, trainer: Trainer, _module: LightningModule) -> None:
        writer = self.logger._stage_writer()
        writer._trainer_step = max(writer._trainer_step, _logger_step(trainer))

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.on_train_epoch_start(trainer, module)

    def on_validation_start(self, trainer: Trainer, _module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._join(trainer)

    def on_test_start(self, trainer: Trainer, _module: LightningModule) -> None:
        self._join(trainer)

    def on_predict_start(self, trainer: Trainer, _module: LightningModule) -> None:
        self._join(trainer)

    def on_save_checkpoint(self, trainer: Trainer, _module: LightningModule, _checkpoint: dict[str, Any]) -> None:
        if (writer := self.logger._stage_writer())._joined:
            writer._hurry()

    def _join(self, trainer: Trainer, purge_step: int | None = None) -> None:
        if self.logger in trainer.loggers:  # The tuner swaps the loggers out.
            self.logger._stage_writer()._join(trainer.world_size, purge_step)


class WatchCallback(Callback):
    """A callback that watches the module into the Trainer's SummaryLogger, at its steps and before clipping.

    Its keywords are those of `lbsummary.torch.watch`. They are spelled out because LightningCLI reads them here.
    """

    def __init__(
        self,
        *,
        every: int | None = None,
        weights: bool = True,
        gradients: bool = True,
        activations: bool = True,
        include: Sequence[str] | None = None,
        find_nan: bool = False,
        replicated: bool | None = None,
        prefix: str = "",
        stats: Iterable[str] | None = None,
        histogram_every: int | None = None,
        updates: bool = False,
        optimizer_state: bool = False,
        overview: bool = True,
        stop_on_nan: bool = False,
        scaler: Any = None,
        compiled: str = "skip",
        spikes: bool = True,
        activation_gradients: bool = False,
        attention: bool = False,
        ignore: Sequence[str] | None = None,
    ) -> None:
        self._watching = Watching({name: value for name, value in locals().items() if name != "self"})

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuses a Trainer whose logger is of another kind."""
        if (logger := _logger_of(trainer)) is not None:
            logger._follow(trainer)
        elif trainer.loggers and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise ValueError("WatchCallback writes into a SummaryLogger: pass one to the Trainer as logger=")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Begins to watch."""
        if (logger := _logger_of(trainer)) is not None:
            self._watching.start(pl_module, logger.experiment.summary, _is_redirected)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Each batch is a block, so that a validation between two micro-batches is not recorded."""
        self._watching.begin(_logger_step(trainer))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        """Lightning has divided the loss by the number of micro-batches, and a gradient scaler has multiplied it."""
        loss = loss.detach().float() * trainer.accumulate_grad_batches
        if (scaler := _scaler_of(trainer)) is not None:  # Its get_scale() would wait for the device.
            loss = loss / scaler.scale(torch.ones_like(loss))
        self._watching.loss(loss)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        """Ends the block."""
        self._watching.end()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A module may skip the rest of its epoch, and Lightning then ends no batch."""
        self._watching.end()

    on_validation_start = on_train_epoch_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leaves no hook behind."""
        self._watching.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Leaves no hook behind, and hands on what has been seen."""
        self._watching.stop(exception)


def _is_redirected(module: torch.nn.Module) -> bool:
    """Under DDP and FSDP, Lightning calls `training_step` through a function that it puts in place of `forward`."""
    return "Redirection" in getattr(vars(module).get("forward"), "__qualname__", "")


def _has_other_ranks() -> bool:
    dist = torch.distributed
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _logger_of(trainer: Trainer) -> SummaryLogger | None:
    return next((logger for logger in trainer.loggers if isinstance(logger, SummaryLogger)), None)


def _scaler_of(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _logger_step(trainer: Trainer) -> int:
    """Not `global_step`, which counts the steps of each of several optimizers."""
    return int(_compat.LOGGER_STEP.of(trainer, trainer.global_step))


def _first_step(trainer: Trainer) -> int | None:
    """The first that a resumed run logs, if known. A checkpoint may be saved before the logger's count has gone on."""
    is_automatic = trainer.lightning_module.automatic_optimization
    counts = _compat.LOGGER_STEP.of(trainer), trainer.global_step if is_automatic else _compat.BATCHES_BEGUN.of(trainer)
    return None if None in counts else max(counts)
