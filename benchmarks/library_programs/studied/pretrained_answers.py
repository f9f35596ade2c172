"""A small chat model from the hub answers long prompts."""

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", device_map="cuda")
ids = torch.ones((16, 2000), dtype=torch.long, device="cuda")
model.generate(ids, attention_mask=ids, max_new_tokens=12, min_new_tokens=12)
