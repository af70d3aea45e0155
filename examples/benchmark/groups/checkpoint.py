"""`ctx.checkpoint` inside a real job, when no save is due."""

from collections.abc import Iterator

from harness import Bench, Row


def measure(bench: Bench) -> Iterator[Row]:
    ours, load = bench.workload("checkpoint", bench.folder())
    yield Row(
        "`ctx.checkpoint` with nothing due",
        f"{ours * 1e9:.2f} ns",
        f"an atomic load {load * 1e9:.2f} ns",
        f"{ours / load:.1f} times",
        "within 3 times",
        ours / load <= 3,
    )
