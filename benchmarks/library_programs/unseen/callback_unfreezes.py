"""A callback unfreezes the encoder in the third epoch."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments


class Unfreeze(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model=None, **others):
        if round(state.epoch) == 3:
            for weight in model.parameters():
                weight.requires_grad = True


model = BertForSequenceClassification(BertConfig(num_hidden_layers=4))
optimizer = torch.optim.AdamW(model.parameters())
model.bert.requires_grad_(False)
rows = [{"input_ids": torch.ones(192, dtype=torch.long), "labels": 1}] * 64
arguments = TrainingArguments("out", per_device_train_batch_size=16, num_train_epochs=5, report_to="none")
Trainer(model, arguments, train_dataset=rows, callbacks=[Unfreeze()], optimizers=(optimizer, None)).train()
