"""A GAN in Lightning, with two optimizers and a data module."""

import pytorch_lightning as pl
import torch
from torch import nn


class Pictures(pl.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.zeros(2048, 4096), batch_size=256, shuffle=True)


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(128, 4096), nn.ReLU(), nn.Linear(4096, 4096))
        self.critic = nn.Sequential(nn.Linear(4096, 2048), nn.LeakyReLU(), nn.Linear(2048, 1))

    def training_step(self, real):
        first, second = self.optimizers()
        made = self.generator(torch.randn(len(real), 128, device=self.device))
        second.zero_grad()
        self.manual_backward((self.critic(made.detach()) - self.critic(real)).mean())
        second.step()
        first.zero_grad()
        self.manual_backward(loss := -self.critic(made).mean())
        first.step()
        self.log("loss", loss, on_epoch=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(x.parameters()) for x in (self.generator, self.critic)]


pl.Trainer(max_epochs=3, precision="bf16-mixed").fit(Gan(), datamodule=Pictures())
