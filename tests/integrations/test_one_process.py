"""Both trainers in this process: their packages and versions, their keywords, and failures."""

import importlib
import inspect
import pickle
import sys

import pytest
import pytorch_lightning
import torch
import torch.utils.tensorboard
import transformers
from accelerate.state import AcceleratorState

from lbsummary._cli import main
from lbsummary.integrations import _compat
from lbsummary.integrations.lightning import SummaryLogger, WatchCallback
from lbsummary.integrations.transformers import SummaryCallback
from lbsummary.torch import watch
from reading import Log
from waiting import until

BACKEND = "aot_eager"  # Inductor would take a minute.
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
SIZES = {"vocab_size": 32, "hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = torch.randint(1, 32, (4, 5), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def forget_accelerates_state(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def module_of(pl):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Tanh())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(TOKENS / 32)

        def training_step(self, batch, _index):
            return self.net(batch).sum()

    return Module


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def trainer_of(folder, model, batches, watching=None, kind=transformers.Trainer, **changes):
    """Each step is all the batches, and changes no weight."""
    options = {"max_steps": 1, "learning_rate": 0.0, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(batches), "save_strategy": "no"}
    arguments = transformers.TrainingArguments(str(folder), remove_unused_columns=False, **options | changes)
    callbacks = [SummaryCallback(folder, **watching or {})]
    return kind(model, arguments, lambda rows: dict(rows[0]), batches, callbacks=callbacks)


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_either_package_takes_the_logger_and_the_callback(tmp_path, name):
    pl, logger = pytest.importorskip(name), SummaryLogger(tmp_path, "", "log")
    trainer = pl.Trainer(logger=logger, callbacks=[WatchCallback()], max_steps=2, **QUIET)
    trainer.fit(module_of(pl)())
    assert isinstance(logger, pl.loggers.TensorBoardLogger) and trainer.log_dir == logger.log_dir
    assert isinstance(logger.experiment, torch.utils.tensorboard.SummaryWriter)
    assert [step for step, _ in Log(tmp_path / "log").series("vitals/loss")] == [0, 1]


def test_the_callback_has_each_keyword_of_watch():
    ours, theirs = (inspect.signature(one).parameters.values() for one in (WatchCallback, watch))
    assert {one.name: one.default for one in ours} == {one.name: one.default for one in [*theirs][2:]}


def test_lightning_cli_takes_the_keywords(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from pytorch_lightning.cli import LightningCLI

    monkeypatch.setattr(sys, "argv", ["train.py"])
    folder, ours = {"save_dir": str(tmp_path), "name": "", "version": "log"}, "lbsummary.integrations.lightning"
    callback = {"class_path": f"{ours}.WatchCallback", "init_args": {"every": 3, "stats": ["mean"], "include": ["*"]}}
    options = {"logger": {"class_path": f"{ours}.SummaryLogger", "init_args": folder}, "callbacks": [callback]}
    LightningCLI(module_of(pytorch_lightning), args={"fit": {"trainer": options | QUIET | {"max_steps": 4}}})
    assert [step for step, _ in Log(tmp_path / "log").series("weights/net.0.bias/mean")] == [0, 3]


def test_a_fused_optimizer_without_clipping_gives_unscaled_gradients(tmp_path):
    options, batch = {"fp16": True, "max_grad_norm": 0}, {"input_ids": TOKENS, "labels": TOKENS}
    trainer = trainer_of(tmp_path, model := llama(), [batch], **options)
    trainer.optimizer = torch.optim.Adam(model.parameters(), 0.0, fused=True)
    # Accelerate sets this up only for a GPU.
    trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu", 256.0)
    trained = trainer.train()
    loss = (model := llama())(**batch).loss
    (loss * trained.training_loss / loss.item()).backward()  # Transformers 4.46 divides by one label too many.
    norm, log = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)), Log(tmp_path)
    assert [log.scalar("gradients/total_2norm"), log.scalar("vitals/gradient_2norm")] == pytest.approx([norm] * 2, 0.02)


def test_versions_that_are_too_old_are_refused(monkeypatch):
    monkeypatch.setattr(pytorch_lightning, "__version__", "1.9.5")
    with pytest.raises(ImportError, match=r"needs pytorch_lightning 2\.0 or later, and found 1\.9\.5"):
        _compat.lightning_packages()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.9.2")
    monkeypatch.delitem(sys.modules, "lbsummary.integrations.transformers")
    with pytest.raises(ImportError, match=r"needs transformers 4\.46 or later, and found 4\.9\.2"):
        importlib.import_module("lbsummary.integrations.transformers")


@pytest.mark.parametrize("has_run_epoch", [True, False])
@pytest.mark.parametrize("place", ["data", "optimizer", "callback", "checkpoint"])
def test_an_exception_between_steps_closes_the_log_and_leaves_no_patch(tmp_path, monkeypatch, place, has_run_epoch):
    def fail(given=None, *_, **__):
        if trainer.state.global_step > 0:
            raise KeyError(place)
        return given

    if not has_run_epoch:
        monkeypatch.setattr(_compat, "RUN_EPOCH", _compat.RUN_EPOCH._replace(path="gone"))
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    trainer = trainer_of(tmp_path, llama(), [{"input_ids": TOKENS, "labels": TOKENS}], **options)
    if place == "data":
        trainer.data_collator = lambda rows: fail(rows[0])
    elif place == "optimizer":
        trainer.create_optimizer().register_step_pre_hook(lambda *_: fail())
    elif place == "callback":
        trainer.add_callback(type("Failing", (transformers.TrainerCallback,), {"on_step_end": lambda *_, **__: fail()}))
    else:
        trainer.save_model = fail
    with pytest.raises(KeyError, match=place):
        trainer.train()
    assert Log(tmp_path).series("vitals/loss")[0][0] == 1
    owners = trainer, trainer.accelerator, trainer.optimizer, trainer.callback_handler
    values = [value for owner in owners for value in vars(owner).values()]
    assert not [one for one in values if inspect.isfunction(one) and "lbsummary/integ" in one.__code__.co_filename]


def test_a_model_that_transformers_has_compiled_is_seen_inside(tmp_path):
    mask = torch.arange(5) < torch.tensor([[5], [2], [3], [4]])
    batch = {"input_ids": TOKENS, "labels": TOKENS, "attention_mask": mask}
    options = {"max_steps": 3, "torch_compile": True, "torch_compile_backend": BACKEND}
    trainer_of(tmp_path / "compiled", llama(), [batch] * 2, {"compiled": "graph", "every": 2}, **options).train()
    trainer_of(tmp_path / "eager", llama(), [batch] * 2, {"every": 2}, max_steps=3).train()
    assert_alike(tmp_path, "activations/model.layers.0.mlp.up_proj/2norm")


def test_a_module_that_is_compiled_for_lightning_is_seen_inside(tmp_path):
    for name in ("compiled", "eager"):
        torch.manual_seed(0)
        module, callback = module_of(pytorch_lightning)(), WatchCallback(compiled="graph", every=2)
        trainer = pytorch_lightning.Trainer(
            logger=SummaryLogger(tmp_path, "", name), callbacks=[callback], max_steps=3, **QUIET
        )
        trainer.fit(torch.compile(module, backend=BACKEND) if name == "compiled" else module)
    assert_alike(tmp_path, "activations/net.1/2norm")


def assert_alike(folder, tag):
    compiled, eager = Log(folder / "compiled"), Log(folder / "eager")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and tag in eager.tags
    for name in [name for name in eager.tags if name.startswith(("activations", "vitals")) and name.endswith("2norm")]:
        assert compiled.series(name) == [(step, pytest.approx(value, 1e-4)) for step, value in eager.series(name)]


def test_no_trainer_is_given_a_secret_to_pickle():
    url = "ftp://me:hunter2-secret@127.0.0.1:1/run"
    with pytest.raises(ValueError, match="take the credentials") as raised:
        SummaryLogger(url)
    assert "hunter2" not in str(raised.value) and b"hunter2" not in pickle.dumps(SummaryCallback(url))


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_a_kill_in_mid_training_would_leave_the_steps_so_far(tmp_path, trainer, capsys):
    def look(*_, **__):
        calls.append(None)
        if len(calls) == 4:
            until(lambda: "vitals/loss" in Log(tmp_path).tags and len(Log(tmp_path).series("vitals/loss")) >= 3)
            assert main(["show", str(tmp_path)]) == 0 and "The run has not ended" in capsys.readouterr().out

    calls = []
    if trainer == "lightning":
        callbacks = [WatchCallback(), pytorch_lightning.callbacks.LambdaCallback(on_train_batch_start=look)]
        options = {"logger": SummaryLogger(tmp_path, "", ""), "enable_checkpointing": False, "max_steps": 5}
        pytorch_lightning.Trainer(callbacks=callbacks, **options, **QUIET).fit(module_of(pytorch_lightning)())
    else:
        running = trainer_of(tmp_path, llama(), [{"input_ids": TOKENS, "labels": TOKENS}], max_steps=5)
        running.add_callback(type("Looking", (transformers.TrainerCallback,), {"on_step_begin": look})())
        running.train()
    assert len(calls) == 5 and main(["show", str(tmp_path)]) == 0 and "ended in good order" in capsys.readouterr().out
