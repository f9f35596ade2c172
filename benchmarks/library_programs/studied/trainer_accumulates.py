"""GPT-2 under Trainer, with accumulated gradients and checkpoints."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

rows = [{"input_ids": x, "labels": x} for x in torch.randint(0, 50257, (96, 256))]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    num_train_epochs=1,
    bf16=True,
    gradient_checkpointing=True,
    report_to="none",
)
Trainer(GPT2LMHeadModel(GPT2Config(n_layer=6)), arguments, train_dataset=rows).train()
