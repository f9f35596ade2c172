"""A loop by hand under Accelerate, with accumulated gradients."""

import torch
from accelerate import Accelerator
from transformers import RobertaConfig, RobertaForTokenClassification

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=8)
model = RobertaForTokenClassification(RobertaConfig(num_hidden_layers=4, num_labels=9))
data = torch.utils.data.TensorDataset(torch.randint(3, 1000, (512, 256)), torch.randint(9, (512, 256)))
loader = torch.utils.data.DataLoader(data, batch_size=16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for ids, labels in loader:
    with accelerator.accumulate(model):
        loss = model(ids, labels=labels).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("state")
