"""Answers signals as PyTorch, torchrun and Lightning do, and trains nothing.

As `torchrun`, it starts two workers. With `--lightning`, it saves in its handler and requeues its job.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path


def torchrun():
    with socket.create_server(("", 0)) as free:
        port = str(free.getsockname()[1])
    shared = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    workers = [
        subprocess.Popen([sys.executable, *sys.argv[1:]], env=shared | {"RANK": rank}, start_new_session=True)
        for rank in "01"
    ]

    def end_the_workers(number, _):
        for worker in workers:
            os.killpg(worker.pid, number)
        sys.exit(1)

    signal.signal(signal.SIGTERM, end_the_workers)
    while any(worker.poll() is None for worker in workers):
        time.sleep(0.1)
    sys.exit(max(worker.returncode != 0 for worker in workers))


def start_loader():
    if loader := os.fork():
        return loader
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def meet(rank):
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0:
        return socket.create_server(("", address[1])).accept()[0]
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.1)


def train():
    steps, rank, path = int(sys.argv[-1]), int(os.environ.get("RANK", 0)), Path(os.environ["SENDOFF_DIR"], "step")
    step, stopping, trainer = int(path.read_text()) if path.exists() else 0, [], os.getpid()

    def save():
        assert os.getpid() == trainer, "a loader was told to save"
        time.sleep(0.5)
        assert os.waitpid(loader, os.WNOHANG) == (0, 0), "the loader was killed"
        path.with_suffix(".new").write_text(str(step))
        path.with_suffix(".new").replace(path)

    def save_and_requeue(*_):
        os.write(2, b"Handling auto-requeue signal\n")
        save()
        array = os.environ.get("SLURM_ARRAY_JOB_ID")
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
        subprocess.call(["scontrol", "requeue", job])

    if "--lightning" in sys.argv:
        signal.signal(signal.SIGUSR1, save_and_requeue)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    else:
        signal.signal(signal.SIGUSR1, lambda *_: stopping.append(True))
    loader = start_loader()
    peer = meet(rank) if os.environ.get("WORLD_SIZE", "1") != "1" else None
    while step < steps:
        time.sleep(0.05)
        if rank == 0:
            os.write(1, f"step {step + 1}\n".encode())
        step += 1
        stops = bytes([bool(stopping)])
        if peer:
            peer.sendall(stops)
            stops += peer.recv(1)
        if any(stops):
            return save() if rank == 0 else None
    if "--lightning" not in sys.argv:
        Path(os.environ["SENDOFF_RESULT"]).write_text(f'{{"steps": {step}}}')


torchrun() if Path(sys.argv[0]).name == "torchrun" else train()
