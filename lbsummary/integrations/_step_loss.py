"""A rank's own loss in a step of Transformers' Trainer, and its weight among the ranks."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Trainer

from ._compat import shifts_labels

_IGNORED_LABEL = -100


def labels_in(trainer: Any, batch: Any) -> Tensor | None:
    """How many labels the Trainer counts in a batch, or None if it has none."""
    if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), Tensor):
        return None
    if isinstance(shifted := batch.get("shift_labels"), Tensor):
        labels = shifted
    elif shifts_labels(trainer):
        labels = labels[..., 1:]
    return labels.ne(_IGNORED_LABEL).sum()


class StepLoss:
    """Adds up the micro-batches of one step. Nothing waits for a device."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loss: Any = 0.0
        self._labels: Any = 0
        self._all_labels: Any = None

    def add(self, share: Tensor, labels: Tensor | None, all_labels: Any) -> None:
        """`share` is the micro-batch's part of the loss, and `all_labels` the count by which the Trainer divides."""
        self._loss = self._loss + share.detach().float()
        self._all_labels = None if labels is None else all_labels
        if labels is not None:
            self._labels = self._labels + labels.to(share.device)

    def take(self) -> tuple[Any, Any]:
        """The mean over this rank's labels, and their weight.

        The Trainer has weighed the loss already if it divides by the labels of all ranks. That is taken out again, or
        a short batch on one rank would be a spike on the others.
        """
        loss, labels, all_labels, trainer = self._loss, self._labels, self._all_labels, self._trainer
        self._loss, self._labels, self._all_labels = 0.0, 0, None
        is_own_loss = getattr(trainer.compute_loss, "__func__", None) is not Trainer.compute_loss
        if all_labels is None or is_own_loss or getattr(all_labels, "ndim", 0) > 0:  # That may ignore the counts.
            return loss, 1.0
        if not trainer.args.average_tokens_across_devices:
            return loss, labels
        weight = labels.clamp(min=1) * trainer.args.world_size / all_labels
        return loss / weight, weight
