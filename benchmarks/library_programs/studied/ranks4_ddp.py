"""Trainer under torchrun."""

import torch
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

rows = [{"pixel_values": torch.zeros(3, 224, 224), "labels": 1}] * 256
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=16,
    num_train_epochs=1,
    bf16=True,
    ddp_find_unused_parameters=False,
    report_to="none",
)
Trainer(ViTForImageClassification(ViTConfig(num_hidden_layers=6)), arguments, train_dataset=rows).train()
