"""A capture of 1 GB, shared by the items of a map."""

import shutil
from collections.abc import Iterator

from harness import Bench, Row, files_in

BYTES = 1_000_000_000
TYPES = {"floats": "Vec<f64>", "text": "String", "bytes": "serde_bytes::ByteBuf"}


def measure(bench: Bench) -> Iterator[Row]:
    for kind, name in TYPES.items():
        folder = bench.folder()
        peaks = bench.workload("capture", folder, kind, BYTES)
        stored = sum(path.stat().st_size for path in files_in(folder)) / BYTES
        shutil.rmtree(folder, ignore_errors=True)
        highest = max(peaks.values()) / BYTES
        yield Row(
            f"A 1 GB capture: `{name}`",
            ", ".join(f"{process} {peak / 1e6:,.0f} MB" for process, peak in peaks.items()),
            f"its size, {BYTES / 1e6:,.0f} MB",
            f"{highest:.2f} times in memory; {stored:.2f} times on disk",
            "stored once; under 1.3 times in each process",
            highest < 1.3 and stored < 1.3,
        )
