"""A training loop that saves when it is told to stop, alone or as one of several ranks.

sendoff submit --resumable --stop-signal USR1 -- python train.py --steps 5000
"""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

SAMPLES, BATCH, SAVE_EVERY = 4096, 16, 1000


def main() -> None:
    stopping: list[bool] = []
    signal.signal(signal.SIGUSR1, lambda *_: stopping.append(True))
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=5000)
    steps = parser.parse_args().steps
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")

    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 8)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters())
    step, path = 0, Path(os.environ["SENDOFF_DIR"], "state.pt")
    if path.exists():
        state = torch.load(path)
        step = state["step"]
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    trained = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    # The batches follow from the step, so a resumed run sees the data that an unbroken one would.
    starts = ((at * ranks + rank) * BATCH % SAMPLES for at in range(step, steps))
    batches = (range(start, start + BATCH) for start in starts)
    for x, y in DataLoader(data, batch_sampler=batches, num_workers=2):
        loss = torch.nn.functional.mse_loss(trained(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if rank == 0:
            print(f"step {step} loss {loss.item():.6f}")

        # Each rank gets the signal at its own time, and all have to stop after the same step.
        stops = torch.tensor(len(stopping))
        if ranks > 1:
            dist.all_reduce(stops)
        if rank == 0 and (stops > 0 or step % SAVE_EVERY == 0):
            state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)
        if stops > 0:
            break
    else:
        weights = sum(parameter.abs().sum().item() for parameter in model.parameters())
        Path(os.environ["SENDOFF_RESULT"]).write_text(json.dumps({"steps": step, "weights": weights}))
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
