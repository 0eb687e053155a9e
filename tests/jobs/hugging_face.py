"""SummaryCallback on two ranks, with a tiny Llama. The last scenario ends the job with an exception on rank 1."""

import copy
import gc
import time

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from job import barrier, rank, scenario
from lbsummary.integrations.transformers import SummaryCallback

CONFIG = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
TOKENS = torch.randint(32, (24, 5), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
# On CPU ranks, Transformers 4 loads a checkpoint to "cpu:0", which an older torch does not know.
torch.serialization.register_package(11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


class Probe(TrainerCallback):
    """Runs `action(trainer, step)` before each step."""

    def __init__(self, action):
        self.action, self.trainer = action, None

    def on_step_begin(self, args, state, control, **_):
        self.action(self.trainer, state.global_step + 1)

    def on_substep_end(self, args, state, control, model, **_):
        if args.output_dir == "ddp":  # As an evaluation does, when an epoch ends between two micro-batches.
            with torch.no_grad():
                model(TOKENS[:1])


class Searching(TrainerCallback):
    """In place of a search's backend."""

    def on_train_begin(self, args, state, control, **_):
        state.is_hyper_param_search = True


def trainer_of(name, callback, action=lambda *_: None, model=None, data=DATA, **changes):
    torch.manual_seed(0)
    options = {"max_steps": 4, "logging_steps": 1, "save_strategy": "no", "max_grad_norm": 0.01, "learning_rate": 0.01}
    options |= {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments, probe = TrainingArguments(name, **options | changes), Probe(action)
    callbacks = [probe] if callback is None else [probe, callback]
    probe.trainer = Trainer(model or LlamaForCausalLM(CONFIG), arguments, None, data, DATA[:4], callbacks=callbacks)
    return probe.trainer


def train(facts, trainer, **options):
    trainer.train(**options)
    facts["history"] = [row for row in trainer.state.log_history if "of_rank_1" not in row]
    facts["patched"] = "training_step" in vars(trainer) or "unscale_gradients" in vars(trainer.accelerator)


def keep_weight(trainer, step):
    weight = trainer.model.model.layers[0].mlp.up_proj.weight.detach()
    weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    if rank == 0:
        np.save(f"{trainer.args.output_dir}.npy", weight.numpy())


def keep_and_log(trainer, step):
    keep_weight(trainer, step)
    if rank == 1 and step == 2:
        trainer.log({"of_rank_1": torch.tensor(7.0)})
    for call in range(2 * (step == 2)):
        trainer.log({"twice": float(rank * (call + 1))})


with scenario("unwatched") as facts:
    train(facts, trainer_of("unwatched", None))

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
with scenario("ddp") as facts:
    trainer = trainer_of("ddp", SummaryCallback(every=1), keep_and_log, **EVALUATING)
    train(facts, trainer)
    facts["test"] = trainer.evaluate(metric_key_prefix="test")
    if rank == 0:
        trainer.log({"alone": 1.0, "words": "some text"})

with scenario("resumed") as facts:
    trainer_of("resumed", SummaryCallback(every=1), **EVALUATING).train()
    barrier()
    time.sleep(1)  # The default folder is named by the second.
    trainer = trainer_of("resumed", SummaryCallback(every=1), max_steps=5, **EVALUATING)
    train(facts, trainer, resume_from_checkpoint="resumed/checkpoint-2")

with scenario("retried") as facts:
    gc.freeze()  # Each attempt collects garbage several times, which would take seconds.
    failures = [KeyError(), RuntimeError("CUDA out of memory.")]

    def run_out(_trainer, step):
        if step == 3 and failures:
            raise failures.pop()

    trainer = trainer_of("retried", SummaryCallback("retried/log", every=1), run_out, auto_find_batch_size=True)
    try:
        trainer.train()
    finally:
        facts["history"], facts["patched"] = trainer.state.log_history, "training_step" in vars(trainer)

with scenario("trials"):
    callback = SummaryCallback("trials")
    for _ in range(2):  # As Ray does.
        trainer = trainer_of("trials", Searching(), max_steps=1)
        trainer.add_callback(copy.deepcopy(callback))
        trainer.train()

with scenario("fsdp") as facts:
    from transformers.distributed import DistributedConfig

    torch.manual_seed(0)
    LlamaForCausalLM(CONFIG).save_pretrained("llama")
    barrier()
    sharded = LlamaForCausalLM.from_pretrained("llama", distributed_config=DistributedConfig(fsdp_size=2))
    trainer = trainer_of("fsdp", SummaryCallback("fsdp/log", every=1), keep_weight, sharded)
    train(facts, trainer)
    facts["shard"] = sharded.model.layers[0].mlp.up_proj.weight.to_local().numel()

with scenario("nan") as facts:

    def poison(trainer, step):
        facts["step"] = step
        time.sleep(0.02 * (step > 2))
        if (rank, step) == (1, 2):
            trainer.model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, out: out * torch.nan)

    trainer_of("nan", SummaryCallback("nan/log", stop_on_nan=True), poison, max_steps=2000).train()

with scenario("defaults") as facts:
    # Each text counts up, which is soon learnt. Rank 0 gets a short one at step 25, and rank 1 noise at step 35.
    texts = [(start + torch.arange(12)) % 32 for start in range(36 * 4)]
    data = [{"input_ids": text, "labels": text.clone()} for text in texts]
    for row in data[24 * 4 : 25 * 4 : 2]:
        row["labels"][2:] = -100
    for row in data[34 * 4 + 1 : 35 * 4 : 2]:
        row["labels"] = row["labels"].flip(0)
    options = {"max_steps": 36, "per_device_train_batch_size": 1, "max_grad_norm": 1.0}
    trainer = trainer_of("defaults", callback := SummaryCallback(), data=data, **options)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
    train(facts, trainer)
    facts["found"] = [[one.step, one.kind, one.rank] for one in callback._writer._handle._summary.anomalies]

for name in ("bf16", "fp16", "unclipped"):
    with scenario(name) as facts:
        options = {"fp16": True, "max_grad_norm": 0, "max_steps": 1, "optim": "adamw_torch"}
        options = options if name == "unclipped" else {name: True}
        trainer = trainer_of(name, SummaryCallback(f"{name}/log", every=1), keep_weight, **options)
        if name != "bf16":  # Accelerate sets this up only for a GPU.
            trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu", 256.0)
        train(facts, trainer)
        facts["scaled_steps"] = (
            trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict()["_growth_tracker"]
        )


def fail(trainer, step):
    if (rank, step) == (1, 3):
        trainer.model.lm_head.register_forward_hook(lambda *_: {}["the cause"])


trainer_of("failed", SummaryCallback("failed/log", every=1), fail).train()
