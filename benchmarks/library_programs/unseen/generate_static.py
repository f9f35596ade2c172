"""Sampling with a static cache, from a model in 8 bits."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
model = AutoModelForCausalLM.from_pretrained(
    NAME,
    quantization_config=BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
    dtype=torch.float16,
    device_map={"": 0},
)
inputs = tokenizer(["Once upon a time " * (1 + at) for at in range(24)], padding=True, return_tensors="pt").to(
    model.device
)
out = model.generate(
    **inputs, max_new_tokens=30, min_new_tokens=30, do_sample=True, top_p=0.9, cache_implementation="static"
)
print(out.shape)
