"""4-bit weights with nested scales, adapters, and an 8-bit optimizer."""

import bitsandbytes as bnb
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

four = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", quantization_config=four, device_map="auto")
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(r=64, target_modules="all-linear")).train()
optimizer = bnb.optim.AdamW8bit([x for x in model.parameters() if x.requires_grad])
for _ in range(4):
    ids = torch.ones((2, 128), dtype=torch.long, device="cuda")
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
