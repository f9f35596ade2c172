"""A long answer, with its scores."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    vocab_size=8000,
    hidden_size=1024,
    intermediate_size=1024,
    num_hidden_layers=3,
    num_attention_heads=8,
    num_key_value_heads=4,
)
model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
ids = torch.ones((64, 16), dtype=torch.long, device="cuda")
out = model.generate(
    ids,
    attention_mask=ids,
    max_new_tokens=200,
    eos_token_id=None,
    pad_token_id=0,
    output_scores=True,
    return_dict_in_generate=True,
)
assert out.sequences.shape == (64, 216) and len(out.scores) == 200
