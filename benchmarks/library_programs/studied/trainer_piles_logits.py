"""An evaluation that keeps the logits of a masked language model."""

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

rows = [{"input_ids": x, "labels": x} for x in torch.randint(0, 30000, (150, 128))]
trainer = Trainer(
    BertForMaskedLM(BertConfig(num_hidden_layers=2)),
    TrainingArguments("out", report_to="none"),
    compute_metrics=lambda found: {},
)
assert len(trainer.predict(rows).predictions) == 150
