"""Situations in which `watch` could be silently wrong, on 3 ranks under torchrun."""

import contextlib
import dataclasses
import gc
import itertools
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from job import barrier, rank, scenario
from lbsummary import NonFiniteError, Summary
from lbsummary.torch import watch
from lbsummary.torch._nan.verdicts import Verdicts
from models import Net, Trap, batch, loss_of

PLANS = sys.modules["__main__"].PLANS


def trapped():
    return nn.Sequential(nn.Linear(5, 3), Trap(), nn.Linear(3, 2))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.expert = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.expert.weight)

    def forward(self, x):
        return 3 * self.shared(x) + (4, 12, 0)[rank] * self.expert(x)


with scenario("experts"), Summary("experts") as summary:
    inner = Experts()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["expert.weight"])
    model = DistributedDataParallel(inner)
    with watch(inner, summary, updates=True) as watcher, watcher.step(0):
        model(torch.ones(1)).backward()
        if rank == 2:
            inner.expert.weight.grad = None  # As if it had been given no token.
        torch.optim.SGD(inner.parameters(), lr=1).step()

with scenario("evaluated"), Summary("evaluated") as summary:
    model = PLANS["fsdp"][0](Net())
    with watch(model, summary, every=1, find_nan=True) as watcher:
        for step in range(2):
            with watcher.step(step, prefix="eval/"), torch.no_grad():
                model(batch(step))
        for step in range(2):
            with watcher.step(step):
                loss_of(model, batch(step)).backward()


@contextlib.contextmanager
def without_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


for name in [name for name in ("ddp", "fsdp", "flat") if name in PLANS]:
    with scenario(f"unsynced_{name}") as facts, Summary(f"unsynced_{name}") as summary:
        model, alone = PLANS[name][0](Net()), Net()
        with watch(model, summary, every=1) as watcher:
            for step, is_synced in ((0, False), (0, True), (1, False)):
                with watcher.step(step), contextlib.nullcontext() if is_synced else without_sync(model):
                    loss_of(model, batch(0).chunk(3)[rank]).backward()
        (2 * loss_of(alone, batch(0))).backward()
        facts["norm"] = nn.utils.clip_grad_norm_(alone.parameters(), 1e9).item()

with scenario("by_hand"), Summary("by_hand") as summary, watch(model := Net(), summary, every=1) as watcher:
    for step in range(3):
        with watcher.step(step):
            loss_of(model, batch(step)).backward()

for name, is_trained in (("never_removed", True), ("untrained", False)):
    with scenario(name), Summary(name) as summary, torch.set_grad_enabled(is_trained):
        watcher = watch(model := Net(), summary, gradients=is_trained)
        with watcher.step(0):
            loss = loss_of(model, batch(0))
            is_trained and loss.backward()
    watcher.remove()

with scenario("swapped"), Summary("swapped") as summary:
    wrapper = DistributedDataParallel(model := trapped())
    with watch(model, summary) as watcher, watcher.step(0):
        wrapper(batch(0)).sum().backward()
    del wrapper
    gc.collect()
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.ones(1)))

with scenario(f"self{rank}"), Summary(f"self{rank}", "self") as summary:
    with watch(model := PLANS["fsdp"][0](Net()), summary) as watcher, watcher.step(0):
        loss_of(model, batch(0)).backward()

for name in ("compiled", "compiled_function"):
    with scenario(name) as facts, Summary(name) as summary:
        torch.compiler.reset()
        inner = trapped()
        wrapped = DistributedDataParallel(inner)
        call = torch.compile(wrapped if name == "compiled" else lambda x: wrapped(x), backend="aot_eager")  # noqa: B023
        with watch(inner, summary, find_nan=True) as watcher:
            for step in range(3):
                inner[1].armed = "forward" if (rank, step) == (1, 1) else None
                with watcher.step(step):
                    call(batch(step)).sum().backward()
                summary.flush()
        facts["found"] = watcher.first_nonfinite and dataclasses.astuple(watcher.first_nonfinite)

with scenario("trainers") as facts, Summary("trainers", trainer=rank // 2) as summary:
    with watch(model := trapped(), summary, gradients=False, find_nan=True) as watcher:
        for step in (1, 2):
            model[1].armed = "forward" if (rank, step) in ((2, 1), (0, 2)) else None
            with watcher.step(step):
                model(batch(step))
            summary.flush()
    facts["found"] = watcher.first_nonfinite and dataclasses.astuple(watcher.first_nonfinite)

if "fsdp" in PLANS:
    with scenario("unawaited") as facts, Summary("unawaited") as summary:
        model, event = PLANS["fsdp"][0](Net()), object()
        with watch(model, summary) as watcher, mock.patch.object(torch.cpu.Stream, "wait_event") as wait_event:
            with watcher.step(0):
                loss_of(model, batch(0)).backward()
                model._get_fsdp_state()._fsdp_param_group._post_reduce_event = event  # A CPU's streams make none.
        facts["waited"] = mock.call(event) in wait_event.call_args_list

learn = Verdicts.learn


def learn_late(verdicts, news):
    time.sleep(1.2)
    learn(verdicts, news)


for mode in ("waiting", "background", "automatic", "background_late", "automatic_late"):
    Verdicts.learn = learn_late if mode.endswith("late") and rank == 2 else learn
    with scenario(f"stop_{mode}") as facts:
        model = DistributedDataParallel(trapped())
        try:
            with (
                Summary(f"stop_{mode}", flush_secs=600 if "automatic" in mode else None) as summary,
                watch(model, summary, every=10**6, stop_on_nan=True) as watcher,
            ):
                for facts["step"] in itertools.islice(itertools.count(1), 2000):
                    model.module[1].armed = "forward" if (rank, facts["step"]) == (1, 3) else None
                    with watcher.step(facts["step"]):
                        model(batch(0)).sum().backward()
                    time.sleep(0.02)
                    if "automatic" not in mode:
                        summary.flush(wait=mode == "waiting")
        except NonFiniteError as error:
            facts["first"] = dataclasses.astuple(error.first)
            raise

Verdicts.learn = learn

with scenario("asserts"), contextlib.ExitStack() as stack:
    stack.callback(barrier) if rank == 1 else None
    with Summary("asserts") as summary, watch(model := trapped(), summary, find_nan=True) as watcher:
        model[1].armed = "forward" if rank == 1 else None
        with watcher.step(1):
            output = model(batch(0))
        assert output.isfinite().all()
        dist.barrier()
