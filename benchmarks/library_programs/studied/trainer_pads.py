"""A classifier from the hub, on texts of many lengths, with an evaluation and its metric."""

import numpy as np
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

NAME = "distilbert/distilbert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(NAME)
texts = Dataset.from_dict(
    {
        "text": ["a fine film " * (3 + at * 37 % 41 + 90 * (at == 77)) for at in range(128)],
        "label": [at % 2 for at in range(128)],
    }
)
rows = texts.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)


def accuracy(found):
    return {"accuracy": float((np.argmax(found.predictions, -1) == found.label_ids).mean())}


arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=16,
    num_train_epochs=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    report_to="none",
)
trainer = Trainer(
    model,
    arguments,
    DataCollatorWithPadding(tokenizer),
    rows,
    rows,
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train()
trainer.save_model("best")
