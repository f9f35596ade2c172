"""Whisper under Trainer in float16, with a collator that pads only the labels."""

import torch
from transformers import Trainer, TrainingArguments, WhisperConfig, WhisperForConditionalGeneration


def collate(rows):
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(x["labels"]) for x in rows], True, -100)
    return {"input_features": torch.stack([x["input_features"] for x in rows]), "labels": labels}


rows = [{"input_features": torch.zeros(80, 3000), "labels": [5] * (30 + at * 53 % 170)} for at in range(40)]
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=1, fp16=True, optim="adamw_torch", report_to="none"
)
Trainer(WhisperForConditionalGeneration(WhisperConfig()), arguments, collate, rows).train()
