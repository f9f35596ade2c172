"""A Lightning module whose validation keeps its outputs on the card until the epoch ends."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(5000, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 5000))
        self.outputs = []

    def training_step(self, batch, at):
        return nn.functional.cross_entropy(self.body(batch[0]).flatten(0, 1), batch[0].flatten())

    def validation_step(self, batch, at):
        self.outputs.append(self.body(batch[0]))

    def on_validation_epoch_end(self):
        self.log("mean", torch.cat(self.outputs).mean())
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


data = TensorDataset(torch.randint(5000, (640, 64)))
L.Trainer(accelerator="gpu", max_epochs=4, accumulate_grad_batches=4, logger=False).fit(
    Tagger(), DataLoader(data, 32), DataLoader(data, 16)
)
