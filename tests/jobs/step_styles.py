"""The loops of `loops.py` on 2 ranks, in each style: by mpi4py under mpirun, and by DDP and FSDP2 under torchrun."""

import dataclasses
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import job
from job import rank, scenario, size
from lbsummary import Summary, SummaryWriter
from lbsummary.torch import watch
from loops import STYLES, Loop, Model, Training, batch, some_loops

IS_MPI = hasattr(job, "MPI")


def average(tensor):
    if IS_MPI:
        job.MPI.COMM_WORLD.Allreduce(job.MPI.IN_PLACE, tensor.numpy())
    else:
        dist.all_reduce(tensor)
    tensor.numpy()[...] /= size


def average_gradients(model):
    for parameter in model.parameters():
        average(parameter.grad)


def sharded(model):
    for part in (model.block, model):
        torch.distributed.fsdp.fully_shard(part, mesh=torch.distributed.init_device_mesh("cpu", (size,)))
    return model


WITH_OPTIMIZER = ("one", "two", "closure", "fused")
if IS_MPI:
    PLANS = {"mpi4py": ({"average": average_gradients}, some_loops(5, 1, update=WITH_OPTIMIZER, compiled=(False,)))}
else:
    compiled = (False, True) if torch.__version__ >= "2.6" else (False,)  # Before, DDP cannot compile a checkpoint.
    PLANS = {"ddp": ({"wrap": DistributedDataParallel}, some_loops(4, 2, compiled=compiled))}
if not IS_MPI and torch.__version__ >= "2.6":
    loops = some_loops(3, 3, update=("one", "two", "closure"), compiled=(False,), clip=("", "norm"))
    PLANS["fsdp2"] = {"wrap": sharded}, loops

runs = []
for plan, (options, loops) in PLANS.items():
    for index, loop in enumerate(loops):
        make = functools.partial(Training, loop, rank, size, **options)
        unwatched = make().run()
        for style in STYLES:
            with scenario(name := f"{plan}-{index}-{style}") as facts, Summary(name) as summary:
                training = make()
                watcher = watch(
                    training.inner if index % 2 else training.call, summary, every=1, stats=["2norm", "max"]
                )
                facts["is_same"] = all(map(torch.equal, training.run(watcher, style), unwatched))
            runs.append((name, dataclasses.astuple(loop)))
job.tell("runs", runs=runs)


def by_hand(model, watcher, clears_first, before_update=lambda: None):
    for step in range(2):
        loss = model(batch(step).chunk(size)[rank]).square().mean()
        clears_first and model.zero_grad()
        loss.backward()
        before_update()
        for parameter in model.parameters():
            parameter.data -= 0.05 * parameter.grad
        clears_first or model.zero_grad()


for name, clears_first in (("left", True), ("cleared", False)):
    with scenario(name), Summary(name) as summary, watch(model := Model(), summary) as watcher:
        by_hand(model, watcher, clears_first, functools.partial(average_gradients, model))

with scenario("never_averaged"), Summary("never_averaged") as summary, watch(model := Model(), summary) as watcher:
    by_hand(model, watcher, False)

with scenario("shards"), Summary("shards") as summary:
    model = nn.Linear(1, 2)
    nn.init.zeros_(model.bias)
    model.weight.data = torch.tensor([[3.0], [4.0]]) * (1 + rank)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with watch(model, summary):
        for _ in range(2):
            (model(torch.zeros(1)) * torch.tensor([1.0, 2.0 + rank])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

with scenario("same_batch"), Summary("same_batch") as summary, watch(model := Model(), summary):
    model(batch(0)).sum().backward()

with scenario("main_grad"), Summary("main_grad") as summary:

    def keep_in_main_grad(parameter):
        parameter.main_grad += parameter.grad
        parameter.grad = torch.empty_like(parameter)

    model = Model()
    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
        parameter.register_post_accumulate_grad_hook(keep_in_main_grad)
    wrapper = type("DistributedDataParallel", (nn.Sequential,), {})()  # Megatron's has this name, and no reducer.
    wrapper.module = model
    with watch(wrapper, summary) as watcher, watcher.step(0):
        wrapper(batch(0).chunk(size)[rank]).square().mean().backward()
        for parameter in model.parameters():
            average(parameter.main_grad)

if not IS_MPI:
    with scenario("uneven"), Summary("uneven") as summary:
        model = DistributedDataParallel(Model())
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with watch(model, summary, weights=False):
            for _ in range(2):
                with model.join():
                    for step in range(2 + rank):
                        optimizer.zero_grad()
                        model(batch(step)).square().mean().backward()
                        optimizer.step()

for name, options in (("rank_0_writes", {}), ("rank_0_alone", {"comm": "self"})):
    with scenario(name):
        training = Training(Loop(), rank, size, **next(iter(PLANS.values()))[0])
        writer = SummaryWriter(name, **options) if rank == 0 else None
        training.run(writer and watch(training.model, writer.summary))
        writer and writer.close()
