"""GPT-2 from the hub, fine-tuned in full."""

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

rows = [{"input_ids": x, "labels": x} for x in torch.randint(0, 50257, (32, 512))]
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
Trainer(model, TrainingArguments("out", num_train_epochs=1, report_to="none"), train_dataset=rows).train()
