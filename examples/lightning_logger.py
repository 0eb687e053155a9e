"""A logger and a callback for PyTorch Lightning, which starts the two ranks itself. A small network learns a sine.

python examples/lightning_logger.py
"""

import lightning.pytorch as pl
import torch
from torch import nn

from lbsummary.integrations.lightning import SummaryLogger, WatchCallback


class Sine(pl.LightningModule):
    def __init__(self, width: int = 32, rate: float = 0.02) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(batch), batch.sin())
        self.log("loss", loss)  # Written as the mean over the ranks, with no sync_dist.
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


if __name__ == "__main__":
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        gradient_clip_val=1.0,
        logger=SummaryLogger("runs", name="lightning"),
        callbacks=[WatchCallback(every=50)],
    )
    trainer.fit(Sine(), torch.utils.data.DataLoader(torch.linspace(-3, 3, 12_800)[:, None], 32, shuffle=True))
