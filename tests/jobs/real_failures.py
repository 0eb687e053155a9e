"""A small Llama that goes wrong by itself or by its data, on 2 ranks, with every default."""

import gzip
import sys

import torch

from job import rank, scenario
from launching import ROOT
from lbsummary import Summary
from lbsummary.torch import watch

sys.path.append(str(ROOT / "benchmarks"))
import trial_models as models

BAD = {57: gzip.compress(models.source()[:9000]), 64: bytes(999)}
RUNS = {setup: {"setup": setup} for setup in ("ddp", "fsdp2", "accumulation", "compile")}
RUNS["no_loss"] = {"tells_loss": False}
RUNS["high_rate"] = {"rate": 5e-2, "schedule": lambda _: 1, "steps": 17}
RUNS["bfloat16"] = {"rate": 1e-3, "schedule": lambda _: 1, "steps": 17}

for name, fields in RUNS.items():
    with scenario(name) as facts:
        torch.manual_seed(0)
        task = models.llama(layers=2)
        vars(task).update({"steps": 66} | fields)
        task.batch = lambda step, usual=task.batch: (
            models.cut_from(models.as_tokens(BAD[step])) if rank and step in BAD else usual(step)
        )
        task.model.to(torch.bfloat16 if name == "bfloat16" else torch.float32)
        model = task.wrapped()
        torch.manual_seed(rank + 1)
        with Summary(name) as summary, watch(model, summary) as watcher:
            facts["losses"] = list(task.train(model, watcher))
        facts["found"] = [anomaly[:4] for anomaly in watcher.anomalies]
