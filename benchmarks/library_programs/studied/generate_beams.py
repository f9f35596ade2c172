"""Beam search."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(n_layer=4, vocab_size=4000)).cuda().eval()
ids = torch.ones((16, 10), dtype=torch.long, device="cuda")
model.generate(
    ids, attention_mask=ids, max_new_tokens=120, num_beams=4, eos_token_id=None, pad_token_id=0, early_stopping="never"
)
