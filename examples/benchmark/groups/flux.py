"""No-op items on Flux, one job each. It needs `flux` on the PATH."""

import shutil
import sys
from collections.abc import Iterator

from harness import CHECKOUT, Bench, Row, expect, output, seconds

ITEMS = 1000
INSTANCE = CHECKOUT / "integration/flux-instance"


def bare_copies(env: dict[str, str]) -> None:
    ids = output("flux", "submit", f"--cc=1-{ITEMS}", "true", env=env)
    # `--wait` would follow each job's event log, which costs time of its own.
    output("flux", "queue", "drain", env=env)
    expect(len(ids.split()), ITEMS)


def measure(bench: Bench) -> Iterator[Row]:
    if shutil.which("flux") is None:
        print("Flux is not measured: `flux` is not on the PATH", file=sys.stderr)
        return
    folder = bench.folder()
    env = {"FLUX_URI": output(INSTANCE, "up", folder, env={"CORES": "2"}).strip()}
    try:
        version = output("flux", "getattr", "version", env=env).strip()
        bare = seconds(lambda: bare_copies(env))
        ours = bench.workload("map-on-flux", bench.folder(), ITEMS, env=env)["seconds"]
    finally:
        output(INSTANCE, "down", folder)

    yield Row(
        f"Flux {version}: {ITEMS:,} no-op items, one job each",
        f"{ours:.1f} s",
        f"`flux submit --cc` of `true` {bare:.1f} s",
        f"{ours / bare:.2f} times the bare copies",
        "within 1.3 times the bare copies",
        ours / bare <= 1.3,
    )
