"""DistributedDataParallel by hand, whose gradients are views of its buckets."""

import os

import torch
import torch.distributed as dist
import torchvision
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group(backend="nccl")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
model = torchvision.models.vit_b_32().to(device)
model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[device.index], gradient_as_bucket_view=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
data = TensorDataset(torch.zeros(256, 3, 224, 224), torch.zeros(256, dtype=torch.long))
for pictures, labels in DataLoader(data, 32, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(pictures.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
    if dist.get_rank() == 0:
        print(loss.item() / dist.get_world_size())
dist.barrier()
dist.destroy_process_group()
