"""How the ranks' values of each of Lightning's metrics are combined. A logger is given only the numbers."""

from typing import Any, NamedTuple

from . import _compat


class Reduction(NamedTuple):
    """What `sync_dist=True` would do with this rank's value."""

    how: str
    weight: float = 1.0


def reductions_in(trainer: Any) -> dict[str, Reduction]:
    """By the name that a logger is given, for the metrics of `self.log` that Lightning has not combined itself."""
    reductions = {}
    for metric in (_compat.RESULTS.of(trainer) or {}).values():
        meta = metric.meta
        if metric.has_reset or not metric.is_tensor or meta.sync.should:
            continue
        how = next(how for how in ("mean", "sum", "max", "min") if getattr(meta, f"is_{how}_reduction"))
        has_loader = meta.add_dataloader_idx and meta.dataloader_idx is not None
        loader = f"/dataloader_idx_{meta.dataloader_idx}" if has_loader else ""
        if meta.on_step:
            reductions[meta.forked_name(True) + loader] = Reduction(how)
        if meta.on_epoch:  # Reading the weight may wait for a device, and it is needed only once the epoch is over.
            is_weighted = how == "mean" and _compat.EPOCH_VALUE.of(metric) is not None
            weight = float(metric.cumulated_batch_size) if is_weighted else 1.0
            reductions[meta.forked_name(False) + loader] = Reduction(how, weight or 1.0)
    return reductions
