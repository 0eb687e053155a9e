"""DTensors on a mesh of 2 by 2 ranks, in logs that span only some of them."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from job import rank, scenario, tell
from lbsummary import Summary, SummaryWriter

grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
whole = torch.arange(16.0).reshape(4, 4)
weight = distribute_tensor(whole, grid, [Replicate(), Shard(0)])
copies = distribute_tensor(whole, grid, [Replicate(), Replicate()])
pair = distribute_tensor(torch.tensor([1.0, 9.0]), grid, [Replicate(), Shard(0)])


def refusal(call, *arguments, **options):
    try:
        call("bad", *arguments, **options)
    except ValueError as error:
        return str(error)


with scenario("default") as facts:
    if rank == 0:
        with SummaryWriter("default") as writer:
            writer.add_histogram("copies", copies, 0)
            summary = writer.summary
            facts["refusals"] = [
                refusal(writer.add_histogram, weight, 0),
                refusal(writer.add_histogram, [weight, weight], 0),
                refusal(writer.add_histogram, weight, 0, bins=3),
                refusal(writer.add_scalar, pair, 0),
                refusal(writer.add_image, weight, 0, dataformats="HW"),
                refusal(writer.add_pr_curve, pair, pair, 0),
                refusal(lambda tag: writer.add_embedding(weight, tag=tag)),
                refusal(summary.reduce_max, weight, 0),
                refusal(summary.reduce_tree, {"good": copies, "part": weight}, 0),
                refusal(summary.reduce_scalar, pair, 0),
                refusal(summary.sum_reduce_scalar, pair, 0),
                refusal(summary.reduce_ranks, pair, 0),
                refusal(summary.reduce_image, weight, 0),
                refusal(summary.reduce_field, weight, 0, offset=(0, 0), shape=(2, 4)),
            ]
        with writer:
            facts["refusals"].append(refusal(writer.add_histogram, weight, 0))

with scenario("self"), SummaryWriter(f"self{rank}", comm="self") as writer:
    writer.add_histogram("part", weight, 0)
    with copy.copy(writer) as again:
        again.close()
        again.add_histogram("reopened", weight, 0)

with scenario("replica"), Summary(f"replica{rank // 2}", grid["shards"].get_group()) as summary:
    summary.reduce_stats("weight", weight, 0)
    summary.reduce_stats("copies", copies, 0)
    summary.reduce_stats("complex", distribute_tensor(whole * (3 + 4j), grid, [Replicate(), Shard(1)]), 0)

with scenario("across") as facts, Summary(f"across{rank % 2}", grid["copies"].get_group()) as summary:
    facts["refusal"] = refusal(summary.reduce_stats, weight, 0)

with scenario("some"), SummaryWriter("some", comm="world") as writer:
    writer.summary.reduce_stats("all", weight, 0)
    if rank == 0:
        writer.summary.reduce_stats("part", weight, 0)
        writer.summary.reduce_stats("copies", copies, 0)
        writer.add_histogram("histogram", weight, 0)

with scenario("world") as facts, SummaryWriter("world", comm="world") as writer:
    writer.add_histogram("weight", weight, 0)
    facts["refusals"] = [
        refusal(lambda tag: writer.add_embedding(weight, tag=tag)),
        refusal(writer.summary.reduce_scalar, pair, 0),
    ]

dist.destroy_process_group()
with SummaryWriter(f"afterwards{rank}") as writer:
    tell("afterwards", refusals=[refusal(writer.add_histogram, array, 0) for array in (weight, copies)])
