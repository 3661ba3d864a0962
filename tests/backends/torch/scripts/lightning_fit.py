import logging
import sys

import lightning
import torch
from torch import nn


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 3)
        self.decoder = nn.Linear(3, 6)
        self.scale = nn.Parameter(torch.ones(()))

    def error(self, x):
        code = self.encoder(x) * 4
        if "faulty" in sys.argv:
            code = code.round()  # culprit
        return (self.decoder(code) * self.scale - x).square().mean()

    def training_step(self, batch):
        loss = self.error(batch)
        self.log("loss", loss)
        print(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("validation", self.error(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


logging.disable(logging.INFO)
torch.manual_seed(0)
batches = torch.utils.data.DataLoader(torch.randn(32, 6), batch_size=8)
trainer = lightning.Trainer(
    max_epochs=4,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Autoencoder(), batches, batches)
