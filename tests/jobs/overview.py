"""A layer dies under DDP with `flush_secs`, and in a stage that only rank 1 holds."""

from torch.nn.parallel import DistributedDataParallel

from job import rank, tell
from lbsummary import Summary
from lbsummary.torch import watch
from test_overview import network, train

with Summary("clock", flush_secs=0.05) as summary:
    wrapper = DistributedDataParallel(network())
    wrapper.__dict__["blocks"] = wrapper.module.blocks
    train(wrapper, summary, watcher := watch(wrapper, summary, every=1))
tell("clock", found=watcher.anomalies)

with Summary("stages") as summary:
    model = network()
    watcher = watch(model, summary, every=1, prefix=f"stage{rank}/")
    train(model, summary, watcher, *([] if rank else [lambda _: None]))
tell("stages", found=watcher.anomalies)
