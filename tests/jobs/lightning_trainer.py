"""SummaryLogger and WatchCallback on two ranks. The last scenario ends the job with an exception on rank 1."""

import importlib
import inspect
import itertools
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from job import barrier, rank, scenario
from lbsummary import SummaryWriter
from lbsummary.integrations.lightning import SummaryLogger, WatchCallback
from lbsummary.torch import watch

try:
    import lightning.pytorch as pl
except ImportError:  # The oldest version is tried under the other name.
    import pytorch_lightning as pl

Mixed = getattr(pl.plugins, "MixedPrecision", None) or pl.plugins.MixedPrecisionPlugin
DATA = torch.utils.data.DataLoader(torch.randn(24, 4, generator=torch.Generator().manual_seed(0)), 2)


class Module(pl.LightningModule):
    def __init__(self, width=8, name="", fused=False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
        self.norms, self.losses, self.sharded = [], [], False

    def configure_model(self):
        if self.hparams.name == "fsdp" and not self.sharded:
            torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
            self.sharded = True

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01, fused=self.hparams.fused)

    def training_step(self, batch, _index):
        self.log("own", float(10 * self.global_step + rank))
        if rank == 0:
            self.log("of_rank_0", 3.0, rank_zero_only=True)
        loss = self.net(batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.norms.append(float(whole(nn.utils.clip_grad_norm_(self.parameters(), 0.01))))
        weight = whole(self.net[0].weight.detach())
        if rank == 0:
            np.save(f"{self.hparams.name}.npy", weight.numpy())

    def validation_step(self, batch, _index):
        self.log("validation", self.net(batch).mean() * 0 + self.global_step + rank, sync_dist=True)

    def test_step(self, batch, _index):
        self.log("test", float(rank))
        self.log("hp_metric", 0.5)


class TwoOptimizers(Module):
    def __init__(self, name):
        super().__init__(name=name)
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), 0.01) for index in (0, 2)]

    def training_step(self, batch, index):
        self.log("batch", float(index))
        self.manual_backward(self.net(batch).square().mean())
        self.norms.append(float(nn.utils.clip_grad_norm_(self.parameters(), 0.01)))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


class Skipping(Module):
    """In micro-batches of two: skips the first step, takes the second, and stops within the third."""

    def training_step(self, batch, index):
        self.trainer.should_stop = index == 4
        loss = self.net(batch).square().mean()
        return None if index == 1 else loss


class EveryOther(TwoOptimizers):
    def training_step(self, batch, index):
        self.manual_backward(self.net(batch).square().mean())
        if index % 2:
            self.optimizers()[1].step()
            self.norms.append(norm_of(self.net[2]))
            self.zero_grad()


class BySamples(Module):
    def training_step(self, batch, index):
        samples = 8 * (self.global_step + 1)
        if self.hparams.name == "samples":
            self.log("step", float(samples))
        elif index % 2:
            self.logger.experiment.add_scalar("by_hand", 1, samples)
        return super().training_step(batch, index)


def norm_of(module):
    return float(torch.cat([weight.grad.ravel() for weight in module.parameters()]).norm())


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def trainer_of(name, *callbacks, watch=None, **changes):
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_steps": 6, "accumulate_grad_batches": 2}
    options |= {"log_every_n_steps": 1, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"enable_checkpointing": any(isinstance(one, pl.callbacks.ModelCheckpoint) for one in callbacks)}
    watching = [] if watch is False else [WatchCallback(**watch or {"every": 1})]
    return pl.Trainer(logger=SummaryLogger(".", name, "log"), callbacks=[*callbacks, *watching], **options | changes)


def fit(name, facts, trainer, module=None, **options):
    module = module or Module(name=name)
    trainer.fit(module, DATA, DATA, **options)
    facts["norms"], facts["losses"], facts["version"] = module.norms, module.losses, pl.__version__
    return module


def checkpoints(name):
    return pl.callbacks.ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=2)


def at_batch(action):
    return pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda trainer, module, *_: action(module, trainer.global_step)
    )


with scenario("unwatched") as facts:
    fit("unwatched", facts, trainer_of("unwatched", watch=False, val_check_interval=3))

with scenario("ddp") as facts:
    trainer = trainer_of("ddp", val_check_interval=3)
    module = fit("ddp", facts, trainer)
    trainer.test(module, DATA, verbose=False)
    trainer.validate(module, DATA, verbose=False)
    facts["is_writer"] = isinstance(trainer.logger.experiment, SummaryWriter)
    if rank == 0:
        trainer.logger.log_metrics({"alone": 1.0}, 0)
        trainer.logger.experiment.flush()

with scenario("resumed") as facts:
    fit("resumed", facts, trainer_of("resumed", checkpoints("resumed")))
    barrier()
    fit("resumed", {}, trainer_of("resumed", max_steps=5), ckpt_path="resumed/step=2.ckpt")

for name in ("samples", "by_hand"):
    with scenario(name):
        fit(name, {}, trainer_of(name, checkpoints(name), max_steps=2), BySamples(name=name))
        barrier()
        fit(name, {}, trainer_of(name, max_steps=4), BySamples(name=name), ckpt_path=next(Path(name).glob("*.ckpt")))

with scenario("manual") as facts:
    options = {"accumulate_grad_batches": 1, "max_steps": 10}
    fit("manual", facts, trainer_of("manual", checkpoints("manual"), **options), TwoOptimizers("manual"))
    barrier()
    fit(
        "manual",
        {},
        trainer_of("manual", watch=False, **options),
        TwoOptimizers("manual"),
        ckpt_path="manual/step=4.ckpt",
    )

with scenario("finder"):
    finder, module = pl.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False), Module(name="finder")
    fit("finder", {}, trainer_of("finder", finder, max_steps=1), module)

with scenario("bf16") as facts:
    fit("bf16", facts, trainer_of("bf16", precision="bf16-mixed"))

for name, module, changes in [
    ("fp16", Module(name="fp16"), {}),
    ("fused", Module(name="fused", fused=True), {}),
    ("skipping", Skipping(name="skipping"), {"strategy": "auto", "devices": 1}),  # DDP cannot skip a step.
    ("every_other", EveryOther("every_other"), {"accumulate_grad_batches": 1, "max_steps": 1}),
]:
    with scenario(name) as facts:
        scaling = Mixed("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        if rank < changes.get("devices", 2):
            fit(name, facts, trainer_of(name, plugins=[scaling], **changes), module)

with scenario("fsdp") as facts:
    module = fit("fsdp", facts, trainer_of("fsdp", strategy=pl.strategies.ModelParallelStrategy(2, 1)))
    module.net.reshard()
    facts["shard"] = module.net[0].weight.to_local().numel()

with scenario("defaults") as facts:
    batches = torch.rand(60, 8, 4, generator=torch.Generator().manual_seed(rank))
    batches[2 * 25] *= 1 + 99 * rank
    logger, options = SummaryLogger(".", "defaults", "log"), {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    options |= {"max_epochs": 1, "accumulate_grad_batches": 2, "limit_val_batches": 0, "use_distributed_sampler": False}
    options |= {"enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(logger=logger, callbacks=[WatchCallback()], **options)
    trainer.fit(Module(name="defaults"), torch.utils.data.DataLoader(batches, None))
    facts["found"] = [[one.step, one.kind, one.rank] for one in logger.experiment._handle._summary.anomalies]


class Reducing(Module):
    """Rank 0 logs 1 for batches of 30, and rank 1 logs 9 for batches of 2."""

    def training_step(self, batch, index):
        self.log_all("train")
        if index == 2 and self.hparams.name == "signalled":
            self.logger.finalize("finished")  # As Lightning's handler of Slurm's signal does.
        return self.net(batch).square().mean()

    def validation_step(self, _batch, _index, dataloader_idx=0):
        self.log_all("val")

    def log_all(self, stage):
        for how, is_synced in itertools.product(["mean", "sum", "max", "min"], [False, True]):
            options = {"on_step": True, "on_epoch": True, "batch_size": [30, 2][rank], "sync_dist": is_synced}
            self.log(f"{'synced' if is_synced else 'own'}/{stage}/{how}", 1.0 + 8 * rank, reduce_fx=how, **options)


for name in ("reduced", "signalled", "unannounced"):
    with scenario(name):
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1, "log_every_n_steps": 1}
        options |= {"enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
        if name == "unannounced" and "enable_autolog_hparams" in inspect.signature(pl.Trainer).parameters:
            options["enable_autolog_hparams"] = False
        callbacks = [WatchCallback()] if name == "signalled" else []
        trainer = pl.Trainer(logger=SummaryLogger(".", name, "log"), callbacks=callbacks, **options)
        trainer.fit(Reducing(name=name), DATA, [DATA, DATA])

with scenario("fabric"):
    package = importlib.import_module("lightning_fabric" if pl.__name__ == "pytorch_lightning" else "lightning.fabric")
    fabric = package.Fabric(accelerator="cpu", strategy="ddp", devices=2, loggers=SummaryLogger(".", "fabric", "alone"))
    fabric.launch()
    fabric.log("loss", 1.0 + 2 * rank, 0)
    fabric.log("loss", float("nan") if rank else 1.0, 1)
    fabric.logger.finalize("success")
    model = fabric.setup_module(nn.Sequential(nn.Linear(4, 2)))
    with SummaryWriter("fabric/log", comm="world") as writer, watch(model, writer.summary) as watcher:
        writer.add_scalar("loss", 1.0 + 2 * rank, 0)
        with watcher.step(0):
            fabric.backward(model(torch.ones(1, 4)).sum())

with scenario("nan") as facts:

    def poison(module, step):
        facts["step"] = step
        time.sleep(0.02 * (step > 2))
        if (rank, step) == (1, 2):
            module.net[1].register_forward_hook(lambda _, __, out: out * torch.nan)

    fit("nan", facts, trainer_of("nan", at_batch(poison), watch={"stop_on_nan": True}, max_steps=2000))


def fail(module, step):
    if (rank, step) == (1, 2):
        module.net[1].register_forward_hook(lambda *_: {}["the cause"])


fit("failed", {}, trainer_of("failed", at_batch(fail)))
