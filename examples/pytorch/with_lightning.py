"""Stock Lightning, which saves on SIGUSR1 inside a Slurm job and resumes from its root folder.

sendoff submit --resumable --stop-signal USR1 -- python with_lightning.py --steps 5000
"""

import argparse
import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor], _index: int) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        print(f"step {self.global_step + 1} loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=5000)
    inputs = torch.randn(4096, 8)
    data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), batch_size=16, num_workers=2)
    trainer = lightning.Trainer(
        default_root_dir=os.environ["SENDOFF_DIR"], max_steps=parser.parse_args().steps, enable_progress_bar=False
    )
    trainer.fit(Model(), data)


if __name__ == "__main__":
    main()
