"""The first FSDP, with a flat parameter for each block."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = nn.Sequential(*(nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True) for _ in range(6)))
model = FullyShardedDataParallel(
    model, auto_wrap_policy=ModuleWrapPolicy([nn.TransformerEncoderLayer]), device_id=torch.cuda.current_device()
)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    model(torch.randn(4, 128, 1024, device="cuda")).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
