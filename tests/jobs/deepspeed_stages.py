"""DeepSpeed's ZeRO stages on 2 ranks."""

import dataclasses

import deepspeed
import torch

from job import rank, scenario
from lbsummary import Summary
from lbsummary.torch import watch
from models import Net, batch, loss_of

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.

for stage in range(4):
    for watched in ("engine", "inner", "early"):
        with scenario(f"{watched}{stage}") as facts, Summary(f"{watched}{stage}") as summary:
            net, options = Net(reentrant=True), {"every": 2, "find_nan": True}
            watcher = watched == "early" and watch(net, summary, **options)
            if watcher:
                with watcher.step(-2, prefix="before/"), torch.no_grad():
                    net.first(batch(0))
            config = {
                "train_micro_batch_size_per_gpu": 6,
                "gradient_clipping": 0.0,
                "zero_allow_untested_optimizer": True,
                "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0}
                if stage == 3
                else {"stage": stage},
            }
            optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1)
            engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
            with watcher or watch(engine if watched == "engine" else net, summary, **options) as watcher:
                for step in range(4):
                    net.block[1].armed = "forward" if (rank, step) == (1, 3) else None
                    with watcher.step(step):
                        engine.backward(loss_of(engine, batch(step).chunk(2)[rank]))
                    step < 3 and engine.step()
            summary.flush()
            facts["found"] = watcher.first_nonfinite and dataclasses.astuple(watcher.first_nonfinite)
