"""Layers with a sliding window beside full ones, past the window's end."""

import torch
from transformers import Gemma2Config, Gemma2ForCausalLM

config = Gemma2Config(
    vocab_size=2000, hidden_size=256, intermediate_size=512, num_hidden_layers=4, head_dim=256, sliding_window=64
)
model = Gemma2ForCausalLM(config).to("cuda", torch.bfloat16)
ids = torch.ones((96, 8), dtype=torch.long, device="cuda")
model.generate(ids, attention_mask=ids, max_new_tokens=180, eos_token_id=None)
