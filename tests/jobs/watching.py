"""`watch` and DTensors on 3 ranks (DDP, FSDP, own averaging) or on 4 (meshes of two dimensions)."""

import contextlib
import dataclasses
import importlib
import os

import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import job
from job import rank, scenario, size
from lbsummary import Summary
from lbsummary.torch import watch
from models import ADAM, Net, Trap, batch, loss_of

comm = job.MPI.COMM_WORLD if hasattr(job, "MPI") else None
if comm:
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=size)
line = init_device_mesh("cpu", (size,))
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")) if size == 4 else None


def sharded(model, mesh):
    for part in (model.first, model.block, model):
        fully_shard(part, mesh=mesh)
    return model


def flat(model, strategy=ShardingStrategy.FULL_SHARD, **options):
    options |= {"device_id": torch.device("cpu"), "sharding_strategy": strategy}
    model.block = FullyShardedDataParallel(model.block, **options)
    return FullyShardedDataParallel(model, ignored_states=[model.norm.bias], **options)


def tensor_parallel(model):
    return parallelize_module(model, grid["tp"], {"block.0": ColwiseParallel(), "block.2": RowwiseParallel()})


def replicated_over_tensors(model):
    replicate(tensor_parallel(model), device_mesh=grid["dp"])
    replicate.state(model).lazy_init()  # It makes new parameters, which the optimizer must get.
    return model


def average(model):
    for parameter in (p for p in model.parameters() if p.grad is not None):
        local = parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad
        if grid:
            dist.all_reduce(local, group=grid["dp"].get_group())
        else:
            comm.Allreduce(job.MPI.IN_PLACE, local.numpy()) if comm else dist.all_reduce(local)
        local /= 2 if grid else size


# How to wrap the model, how many ways the batch is split, and whether the user averages the gradients.
if grid:
    PLANS = {
        "hsdp": (lambda model: sharded(model, grid), 4, False),
        "fsdp_tp": (lambda model: sharded(tensor_parallel(model), grid["dp"]), 2, False),
        "tp": (tensor_parallel, 2, True),
        "ddp_tp": (lambda model: DDP(tensor_parallel(model), device_mesh=grid["dp"]), 2, False),
        "replicate_tp": (replicated_over_tensors, 2, False),
        "hybrid_flat": (lambda model: flat(model, ShardingStrategy.HYBRID_SHARD, device_mesh=grid), 4, False),
    }
else:
    PLANS = {
        "ddp": (DDP, 3, False),
        "fsdp": (lambda model: sharded(model, line), 3, False),
        "own": (lambda model: model, 3, True),
    }
if not grid and not comm:
    PLANS |= {
        "inner_ddp": (DDP, 3, False),
        "late_inner_zero": (DDP, 3, False),
        "replicate": (replicate, 3, False),
        "flat": (flat, 3, False),
        "inner_flat_originals": (lambda model: flat(model, use_orig_params=True), 3, False),
        "late_inner_flat_gradients": (lambda model: flat(model, ShardingStrategy.SHARD_GRAD_OP), 3, False),
        "flat_unsharded": (lambda model: flat(model, ShardingStrategy.NO_SHARD), 3, False),
    }
if torch.__version__ < "2.6":  # FSDP takes no CPU there.
    PLANS = {name: plan for name, plan in PLANS.items() if "flat" not in name and "sdp" not in name}


def train(plan, summary, steps, fault=None):
    wrap, ways, by_hand = PLANS[plan]
    net, losses = Net(), []
    options = {"every": 99 if fault else 2, "find_nan": True, "replicated": True if plan == "own" else None}
    options |= {"updates": True, "optimizer_state": True}
    watcher = summary and "late" in plan and watch(net, summary, **options)
    model = wrap(net)
    watcher = watcher or (summary and watch(net if "inner" in plan else model, summary, **options))
    if "zero" in plan:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **ADAM)
    else:
        optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    for step in range(steps):
        inputs, now = batch(step).chunk(ways)[rank * ways // size], fault if (rank, step) == (2, 3) else None
        net.block[1].armed = now if now in ("forward", "backward") else None
        if now == "input":
            inputs[0, 0, 0] = torch.nan
        with watcher.step(step) if watcher else contextlib.nullcontext():
            loss = loss_of(model, inputs)
            loss.backward()
            if by_hand:
                average(model)
        if now == "weights":
            gradient = net.block[2].weight.grad
            (gradient.to_local() if isinstance(gradient, DTensor) else gradient)[0, 0] = torch.nan
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if watcher:
        watcher.remove()
        summary.flush()
    return losses, watcher and watcher.first_nonfinite


job.tell("plans", names=list(PLANS))
for plan in PLANS:
    with scenario(plan) as facts, Summary(plan, comm) as summary:
        facts["watched"], found = train(plan, summary, 3)
        facts["unwatched"], _ = train(plan, None, 3)
        assert found is None

for plan in [plan for plan in ("ddp", "fsdp") if plan in PLANS]:
    for fault in ("input", "forward", "backward", "weights"):
        with scenario(f"{plan}_{fault}") as facts, Summary(f"{plan}_{fault}", comm) as summary:
            found = train(plan, summary, 6, fault)[1]
            facts["found"] = found and dataclasses.astuple(found)

with scenario("pipeline") as facts, Summary("pipeline", comm) as summary:
    stage = torch.nn.Sequential(torch.nn.Linear(2, 2), Trap())
    stage[1].armed = "forward" if rank == 1 else None
    received = torch.ones(2)
    with watch(stage, summary, gradients=False, find_nan=True) as watcher, watcher.step(1):
        if rank:
            dist.recv(received, rank - 1)
        sent = stage(received.requires_grad_(rank > 0)).detach()
        if rank < size - 1:
            dist.send(sent, rank + 1)
    summary.flush()
    facts["found"] = watcher.first_nonfinite and dataclasses.astuple(watcher.first_nonfinite)

with scenario("rank_1_alone"), Summary("rank_1_alone", comm) as summary:
    stage = torch.nn.Sequential(torch.nn.Linear(2, 2), Trap())
    stage[1].armed = "forward"
    with watch(stage, summary, every=100, gradients=False, find_nan=rank == 1) as watcher:
        for step in (1, 2):
            with watcher.step(step):
                stage(torch.ones(2))
            summary.sum_reduce_scalar("ranks", 1, step)
            summary.flush()

with scenario("dtensors") as facts, Summary("dtensors", comm) as summary:
    whole = torch.arange(10.0).reshape(2, 5) - 3
    layouts = [(line, [Shard(0)]), (line, [Shard(1)]), (line, [Replicate()]), (DeviceMesh("cpu", [1, 2]), [Shard(1)])]
    if grid:
        layouts += [(grid, [Replicate(), Shard(1)]), (grid, [Shard(0), Shard(1)]), (grid, [Shard(0), Shard(0)])]
        summary.reduce_stats("hidden", distribute_tensor(whole, grid["tp"], [Shard(1)]), 0, replicated=True)
    for index, (mesh, placements) in enumerate(layouts):
        summary.reduce_stats(f"layout{index}", distribute_tensor(whole, mesh, placements), 0)
    summary.sum_reduce_scalar("sum", distribute_tensor(torch.tensor(2.0), line, [Replicate()]), 0)
    try:
        summary.reduce_mean("partial", DTensor.from_local(whole, line, [Partial()]), 0)
    except ValueError as error:
        facts["partial"] = str(error)

if not comm:
    importlib.import_module("meshes" if grid else "surprises")  # It shares this launch.

if comm:
    dist.destroy_process_group()
