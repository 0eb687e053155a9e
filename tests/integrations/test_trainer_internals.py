"""The private names of the trainers and of torch.distributed: each is still there, and may go."""

import inspect
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
import transformers

from lbsummary import SummaryError, SummaryWarning
from lbsummary._transport import store
from lbsummary.integrations import _compat, lightning
from reading import Log

PRIVATE = [value for value in vars(_compat).values() if isinstance(value, _compat.Private)]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch, _index):
        self.log("own", 1.0)
        return self.layer(batch).sum()


def test_each_private_name_is_there(tmp_path):
    trainer, logger = pl.Trainer(logger=False, **QUIET), lightning.SummaryLogger(tmp_path, prefix="p", flush_secs=3)
    found = {
        _compat.LOGGER_STEP: (trainer, 0),
        _compat.BATCHES_BEGUN: (trainer, 0),
        _compat.RESULTS: (trainer, None),
        _compat.EPOCH_VALUE: (torchmetrics.MeanMetric(), None),
        _compat.TAG_PREFIX: (logger, "p"),
        _compat.WRITER_OPTIONS: (logger, {"flush_secs": 3}),
        _compat.RUN_EPOCH: (transformers.Trainer, vars(transformers.Trainer).get("_run_epoch")),
        _compat.LOG_SAVE_EVALUATE: (transformers.Trainer, vars(transformers.Trainer).get("_maybe_log_save_evaluate")),
        _compat.CALLBACK_STATES: (transformers.TrainerState(), {}),
    }
    assert [name.of(found[name][0], "gone") for name in PRIVATE] == [found[name][1] for name in PRIVATE]
    assert "self._loss_shifts_labels" in inspect.getsource(transformers.Trainer)


def test_without_lightnings_private_names_a_run_is_logged_and_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(_compat, "_missed", set())
    for name in ("LOGGER_STEP", "TAG_PREFIX", "WRITER_OPTIONS"):
        monkeypatch.setattr(_compat, name, getattr(_compat, name)._replace(path=f"gone_{name}"))
    data, checkpoint = torch.utils.data.DataLoader(torch.ones(2, 1)), None
    with pytest.warns(SummaryWarning) as caught:
        for epochs in (1, 2):
            logger, watching = lightning.SummaryLogger(tmp_path, "", "log"), lightning.WatchCallback(every=1)
            trainer = pl.Trainer(logger=logger, callbacks=[watching], max_epochs=epochs, **QUIET)
            trainer.fit(Module(), data, ckpt_path=checkpoint)
            checkpoint = trainer.checkpoint_callback.best_model_path
    assert ["has no gone_" in str(one.message) for one in caught if one.category is SummaryWarning] == [True] * 3
    for tag in ("own", "gradients/total_2norm"):
        assert [step for step, _ in Log(tmp_path / "log").series(tag)] == [0, 1, 2, 3]


def test_a_groups_store_is_found_by_either_name(monkeypatch):
    c10d = torch.distributed.distributed_c10d
    assert hasattr(c10d.ProcessGroup, "get_group_store") and hasattr(c10d.PrefixStore, "underlying_store")
    monkeypatch.setattr(c10d, "_get_process_group_store", lambda _: "private")
    assert store._store_of(object()) == "private"
    monkeypatch.delattr(c10d, "_get_process_group_store")
    assert store._store_of(SimpleNamespace(get_group_store=lambda: "public")) == "public"
    with pytest.raises(SummaryError, match="pass comm="):
        store._store_of(object())
