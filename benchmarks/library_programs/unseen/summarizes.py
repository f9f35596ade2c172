"""A pipeline of the program's own: BART writes summaries of batch after batch."""

import torch
from transformers import BartConfig, BartForConditionalGeneration

model = (
    BartForConditionalGeneration(BartConfig(encoder_layers=2, decoder_layers=2, vocab_size=10000)).half().cuda().eval()
)
summaries = []
for batch in torch.ones((48, 400), dtype=torch.long).split(16):
    with torch.inference_mode():
        summaries += model.generate(
            batch.cuda(), max_length=24, min_length=24, num_beams=2, no_repeat_ngram_size=3
        ).tolist()
