"""Gradients and vital signs under DeepSpeed, on 2 ranks."""

import contextlib
import gc
import zlib

import deepspeed
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from job import rank, scenario
from lbsummary import Summary
from lbsummary.integrations.transformers import SummaryCallback
from lbsummary.torch import watch
from models import Net, batch, loss_of
from zero_cases import BF16, CASES, FP16, STEPS, Case

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It is slow to compile, and bypasses gloo.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes in it on any CPU, if slowly.
METHODS = dict(vars(deepspeed.DeepSpeedEngine))
gc.freeze()  # DeepSpeed often collects garbage.


def engine_for(case, without=None, **config):
    net = Net(reentrant=True)
    trained = [p for name, p in net.named_parameters() if p.requires_grad and name != without]
    groups = [{"params": [p for p in trained if p.dim() == dim]} for dim in (1, 2)]
    optimizer = None if "optimizer" in config else torch.optim.SGD(groups, lr=0.1)
    engine = deepspeed.initialize(None, net, optimizer, trained, config=case.config() | config)[0]
    if scaler := getattr(engine.optimizer, "torch_autocast_gradscaler", engine.torch_autocast_z0_gradscaler):
        scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})  # Its own first scale overflows.
    return engine


def train(engine, case, step, watcher=None, factor=1, style="block"):
    for inputs in batch(step).chunk(2)[rank].chunk(case.micro_batches):
        block = watcher.step(step) if watcher and style != "nothing" else None
        with block if block and style == "block" else contextlib.nullcontext():
            loss = loss_of(engine, factor * inputs.to(engine.module.last.weight.dtype)).float()
            watcher and watcher.loss(loss)
            engine.backward(loss)
            case.steps_inside and engine.step()
        case.steps_inside or engine.step()


def weights_of(engine):
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: p.detach().float().clone() for name, p in engine.module.named_parameters()}


def collectives(engine):
    return sum(group._get_sequence_number_for_group() for group in {dist.group.WORLD, engine.data_parallel_group})


def run(case, facts, summary=None, style="block"):
    engine, weights, counts, norms = engine_for(case), [], [], []
    options = {"every": 1, "find_nan": True, "activation_gradients": style != "block"}
    with watch(engine.module, summary, **options) if summary else contextlib.nullcontext() as watcher:
        for step in range(STEPS):
            weights.append(weights_of(engine))
            before = collectives(engine)
            train(engine, case, step, watcher, style=style)
            counts.append(collectives(engine) - before)
            norms.append(float(engine.get_global_grad_norm() or 0))
            with watcher.step(step, prefix="eval/") if watcher else contextlib.nullcontext(), torch.no_grad():
                engine(batch(9).to(engine.module.last.weight.dtype))
    bits = [zlib.crc32(weight.numpy().tobytes()) for weight in weights_of(engine).values()]
    facts["watched" if summary else "unwatched"] = {"bits": bits, "collectives": counts, "norms": norms}
    facts["is_restored"] = dict(vars(deepspeed.DeepSpeedEngine)) == METHODS
    return weights


for name, case in CASES.items():
    with scenario(name) as facts, Summary(name) as summary:
        torch.save(run(case, facts), f"{name}.{rank}.pt")
        run(case, facts, summary)

for name in ("0-accumulation", "1-fp16", "2-autocast", "2-offload", "3-fp16"):
    # Side by side, as half precision's last bits depend on what ran before.
    for style in ("block", "nothing", "number"):
        with scenario(f"{name}-{style}") as facts, Summary(f"{name}-{style}") as summary:
            run(CASES[name], facts, summary, style)

for stage in (1, 2, 3):
    case = Case(stage, 2, stage == 2, {1: None, 2: FP16, 3: BF16}[stage])
    with scenario(f"bad{stage}") as facts:
        engine = engine_for(case)
        with Summary(f"bad{stage}") as summary, watch(engine, summary) as watcher:
            for step in range(50):
                train(engine, case, step, watcher, factor=30 if (step, rank) == (45, 1) else 1)
        facts["found"] = [(anomaly.step, anomaly.kind, anomaly.rank) for anomaly in watcher.anomalies]
        facts["skipped"] = engine.skipped_steps

LEFT_OUT = {
    "unoptimized": {"without": "last.bias"},
    "muon": {"optimizer": {"type": "muon", "params": {"lr": 0.01, "torch_adam": True}}},
    "unmanaged": {"managed_gradient_accumulation": False},
    "updates": {},
}
for name, config in LEFT_OUT.items():
    with scenario(name), Summary(name) as summary:
        engine = engine_for(case := Case(2, 1, name != "unmanaged"), **config)
        with watch(engine, summary, every=1, updates=name == "updates") as watcher:
            for step in range(2):
                train(engine, case, step, watcher)

TOKENS = torch.randint(32, (8, 5), generator=torch.Generator().manual_seed(0))  # Each step is an epoch.
CONFIG = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
for stage in (1, 2, 3):
    with scenario(name := f"trainer{stage}") as facts:
        torch.manual_seed(0)
        model = LlamaForCausalLM(CONFIG)
        model(TOKENS, labels=TOKENS).loss.backward()
        torch.save({key: p.grad for key, p in model.named_parameters()}, f"{name}.{rank}.pt")
        model.zero_grad()
        options = {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "max_grad_norm": 0.1, "use_cpu": True}
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "disable_tqdm": True}
        arguments = TrainingArguments(
            name, deepspeed=Case(stage, 2).config() | {"train_micro_batch_size_per_gpu": 2}, **options
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = Trainer(model, arguments, None, data, callbacks=[SummaryCallback(name, every=1)])
        trainer.train()
        facts["stage"] = trainer.model_wrapped.zero_optimization_stage()
