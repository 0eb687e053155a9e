"""The logger and the callback for PyTorch Lightning."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from .._dropin import SummaryWriter
from ._watching import Watching
from ._writer import StageWriter

__all__ = ["SummaryLogger", "WatchCallback"]


class SummaryLogger(TensorBoardLogger):
    """In place of TensorBoardLogger, with its arguments and folders. A metric is the mean over the ranks that log it.

    Other keywords, such as `flush_secs` and `append`, go to the SummaryWriter.
    """

    _writer: StageWriter | None = None
    _has_saved = False
    _hides_placeholder = False

    @property
    def experiment(self) -> SummaryWriter:  # type: ignore[override]
        """A SummaryWriter of all ranks while a stage runs. Before and after, only rank 0's writes."""
        return self._stage_writer()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Never waits for another rank or for the disk."""
        writer = self.experiment
        for name, value in metrics.items():
            tag = f"{self._prefix}{self.LOGGER_JOIN_CHAR}{name}" if self._prefix else name
            if isinstance(value, Mapping):
                writer.add_scalars(tag, value, step)
            elif not self._hides_placeholder:
                writer.add_scalar(tag, value, step)

    def log_hyperparams(self, params: Any, metrics: dict[str, Any] | None = None, step: int | None = None) -> None:
        """Rank 0's, for the HParams tab and `hparams.yaml`."""
        # Each stage logs a placeholder for hp_metric at step 0, at which TensorBoard would forget its real points.
        self._hides_placeholder = metrics is None and self._fs.isfile(self._hparams_file())
        try:
            super().log_hyperparams(params, metrics, step)
        finally:
            self._hides_placeholder = False

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Also the one call from which a logger can learn its Trainer."""
        if (trainer := getattr(model, "_trainer", None)) is not None:
            self._follow(trainer)
        super().log_graph(model, input_array)

    def save(self) -> None:
        """Writes `hparams.yaml` once. Lightning calls this after each metric, on some ranks or on all."""
        if not self._has_saved:
            self._has_saved = True
            super().save()

    def finalize(self, status: str) -> None:
        """On rank 0, all is written when this returns. After a failure it waits only for seconds."""
        self._has_saved = False
        if status == "success":
            self.save()
            self._stage_writer()._leave()
        elif self._writer is not None:
            self._writer._leave(sys.exc_info()[1] or RuntimeError(f"the trainer's status is {status!r}"))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_writer": None}

    def _stage_writer(self) -> StageWriter:
        if self._writer is None:
            self._writer = StageWriter(self.log_dir, **self._kwargs)
        self._writer._place(rank_zero_only.rank)  # type: ignore[attr-defined]
        return self._writer

    def _hparams_file(self) -> str:
        return os.path.join(self.log_dir, self.NAME_HPARAMS_FILE)

    def _follow(self, trainer: Any) -> None:
        if not any(isinstance(known, _Stages) and known.logger is self for known in trainer.callbacks):
            trainer.callbacks = [_Stages(self), *trainer.callbacks]  # A new list, as Lightning may be going through it.


class _Stages(Callback):
    """Tells the logger when all ranks begin a stage, which is the only time at which they can open the log together."""

    def __init__(self, logger: SummaryLogger) -> None:
        self.logger = logger

    def on_train_start(self, trainer: Trainer, _module: LightningModule) -> None:
        # A finder's own checkpoint is at step 0, where TensorBoard would also forget the hyperparameters.
        self._join(trainer, None if trainer.ckpt_path is None else _first_step(trainer) or None)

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
    """Watches the module into the Trainer's SummaryLogger, at the logger's steps. Gradients are those before clipping.

    Args:
        watch_options: Those of `lbsummary.torch.watch`.
    """

    def __init__(self, **watch_options: Any) -> None:
        self._watching = Watching(watch_options)
        self._is_scaled = self._ran_backward = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuses a Trainer whose logger is of another kind."""
        if (logger := _logger_of(trainer)) is not None:
            logger._follow(trainer)
        elif trainer.loggers and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise ValueError("WatchCallback writes into a SummaryLogger: pass one to the Trainer as logger=")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Begins to watch."""
        if (logger := _logger_of(trainer)) is not None:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            fused = any(getattr(optimizer, "_step_supports_amp_scaling", False) for optimizer in trainer.optimizers)
            self._watching.start(pl_module, logger.experiment.summary, scaler, fused and scaler is not None)
            self._is_scaled = scaler is not None and scaler.is_enabled()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Each batch is a block, so that a validation between two micro-batches is not recorded."""
        self._end_batch(pl_module)  # A module may skip the rest of its epoch, and Lightning then ends no batch.
        self._ran_backward = False
        self._watching.begin(_logger_step(trainer))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """If `training_step` returns None, Lightning runs no backward pass, and unscales nothing."""
        self._ran_backward = True

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        """The gradients are now unscaled, and not yet clipped. With manual optimisation, more optimizers may follow."""
        is_automatic = pl_module.automatic_optimization
        self._watching.take_gradients(self._ran_backward or not (is_automatic and self._is_scaled))
        if is_automatic:
            self._watching.end()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        """Ends the block of a batch that has not stepped."""
        self._end_batch(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leaves no hook behind."""
        self._watching.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Leaves no hook behind, and hands on what has been seen."""
        self._watching.stop(exception)

    def _end_batch(self, module: LightningModule) -> None:
        """Gradients that no optimizer has got are partial, unless the module steps by hand, and may be scaled."""
        self._watching.take_gradients(not (module.automatic_optimization or self._is_scaled))
        self._watching.end()


def _logger_of(trainer: Trainer) -> SummaryLogger | None:
    return next((logger for logger in trainer.loggers if isinstance(logger, SummaryLogger)), None)


def _logger_step(trainer: Trainer) -> int:
    """Not `global_step`, which counts the steps of each of several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _first_step(trainer: Trainer) -> int:
    """The first that a resumed run logs. A checkpoint may be saved before the logger's count has gone on."""
    if trainer.lightning_module.automatic_optimization:
        return max(_logger_step(trainer), trainer.global_step)
    return max(_logger_step(trainer), trainer.fit_loop.epoch_loop.batch_progress.total.ready)
