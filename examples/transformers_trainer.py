"""One line in the Trainer of Hugging Face Transformers. A tiny GPT-2 learns to count.

torchrun --nproc-per-node 2 examples/transformers_trainer.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lbsummary.integrations.transformers import SummaryCallback

rows = (torch.arange(64)[:, None] + torch.arange(8)) % 64
config = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
Trainer(
    GPT2LMHeadModel(config),
    TrainingArguments(
        "runs/transformers", max_steps=60, logging_steps=10, learning_rate=0.01, use_cpu=not torch.cuda.is_available()
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    callbacks=[SummaryCallback(every=10, stop_on_nan=True)],
).train()
