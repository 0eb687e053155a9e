"""A small Llama on padded batches under each wrapper, compiled or not. Rank 0 also runs the whole batch alone."""

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from job import rank, scenario
from lbsummary import Summary
from lbsummary.torch import watch

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(6) >= torch.tensor([[0], [2], [1], [4]])  # Left padding.


def under_ddp(model):
    return torch.compile(DistributedDataParallel(model), backend="aot_eager")


def under_fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.model.layers:
        block.compile(backend="aot_eager", fullgraph=True)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def record(name, wrap, rows, comm="world", **options):
    torch.manual_seed(0)
    model = wrap(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **SIZES)))
    with Summary(name, comm) as summary, watch(model, summary, activation_gradients=True, **options) as watcher:
        with watcher.step(0, MASK[rows]):
            model(TOKENS[rows], attention_mask=MASK[rows]).logits[MASK[rows]].square().sum().backward()


if rank == 0:
    record("alone", lambda model: model, slice(None), "self", attention=True)
for name, wrap, options in [
    ("eager", DistributedDataParallel, {"attention": True}),
    ("ddp", under_ddp, {"compiled": "graph"}),
    ("fsdp2", under_fsdp2, {"compiled": "graph"}),
]:
    with scenario(name):
        record(name, wrap, slice(2 * rank, 2 * rank + 2), **options)
