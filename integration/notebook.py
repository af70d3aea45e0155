"""Runs examples/notebook/sweep.ipynb in a real kernel, which is killed while the sweep runs.

On Slurm, the sweep is preempted meanwhile, and elsewhere it is requeued. SENDOFF_EXECUTOR names the executor.
"""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nbformat
from jupyter_client.manager import KernelManager

import sendoff

NOTEBOOK = Path(__file__).resolve().parent.parent / "examples/notebook/sweep.ipynb"
ITEMS, STEPS, PATIENCE = 8, 100, 240
IS_ON_SLURM = os.environ.get("SENDOFF_EXECUTOR") == "slurm"
# It keeps the first item in the middle of its first attempt until that is interrupted.
SLOW_LOADER = """
def load_batch(seed, step):
    ctx = sendoff.context()
    while step == STEPS // 2 and ctx.job_id and ctx.job_id.endswith("_0") and ctx.attempt == 1 and not ctx.interrupted:
        time.sleep(0.01)
    return real_load_batch(seed, step)
"""


def execute(kernel: KernelManager, cells: dict[str, str]) -> dict[str, dict[str, str]]:
    """Runs the cells in order, and returns what each one shows, by media type."""
    client = kernel.client()
    client.start_channels()
    try:
        client.wait_for_ready(PATIENCE)
        shown: dict[str, dict[str, str]] = {}
        for name, source in cells.items():
            messages: list[dict[str, Any]] = []
            reply = client.execute_interactive(source, timeout=PATIENCE, output_hook=messages.append)["content"]
            assert reply["status"] == "ok", "\n".join([name, *reply.get("traceback", [])])
            outputs = (m["content"]["data"] for m in reversed(messages) if "data" in m["content"])
            shown[name] = next(outputs, {})
        return shown
    finally:
        client.stop_channels()


def interrupt(item: sendoff.Job[Any]) -> None:
    deadline = time.monotonic() + PATIENCE
    while len(item.metrics()) < STEPS // 2:
        assert time.monotonic() < deadline, item.info()
        time.sleep(0.1)
    if IS_ON_SLURM:
        subprocess.run(["sbatch", "-p", "high", "-w", "n1", "-c", "4", "-o", "/dev/null", "--wrap", "true"], check=True)
    else:
        item.requeue()


def check(kernel: KernelManager, executor: sendoff.Executor) -> None:
    notebook = json.loads(NOTEBOOK.read_text())
    nbformat.validate(notebook)
    cells = {cell["id"]: "".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"}
    cells["setup"] += "\nreal_load_batch = load_batch" + SLOW_LOADER
    process = {"process": "__import__('os').getpid()"}

    before = execute(kernel, process | {name: cells[name] for name in ("setup", "submit")})
    kernel.restart_kernel(now=True)
    [sweep] = executor.jobs()
    assert isinstance(sweep, sendoff.Array)
    interrupt(sweep[0])
    waiting = "try: executor.with_options(hold=True).map(abs, [1]).wait(2)\nexcept TimeoutError: pass"
    more = {"unbroken": "(list(fits) == [fit(it) for it in trials], fits.info()['reused'])", "bar": waiting}
    after = execute(kernel, process | cells | more)

    assert before["process"] != after["process"], "the kernel was not restarted"
    assert after["unbroken"]["text/plain"] == f"(True, {ITEMS})", after["unbroken"]
    causes = [event["cause"] for event in sweep[0].events()]
    assert ("preempted" if IS_ON_SLURM else "requeued") in causes, causes
    assert any(event["event"] == "checkpoint" for event in sweep[0].events()), "it did not save"
    assert [record["step"] for record in sweep[0].metrics()] == list(range(1, STEPS + 1))
    assert after["wait"]["text/html"].count("<tr>") == ITEMS + 1
    assert '<progress value="0" max="1">' in after["bar"]["text/html"]
    for picture in ("timeline", "curves"):
        assert len(ElementTree.fromstring(after[picture]["image/svg+xml"]).findall(".//{*}title")) >= ITEMS
    print(after["frame"]["text/plain"])


def main() -> None:
    with tempfile.TemporaryDirectory(dir=os.environ.get("SENDOFF_IT_FOLDER"), ignore_cleanup_errors=True) as scratch:
        os.environ.update(SENDOFF_PROFILE="default", IPYTHONDIR=scratch, XDG_CONFIG_HOME=scratch)
        os.chdir(scratch)
        where = 'partition = "low-nograce"\nnodelist = "n1"\n' if IS_ON_SLURM else ""
        Path("sendoff.toml").write_text(f"[profile.default]\n{where}")
        Path("sendoff.toml").chmod(0o644)
        # A relative path, since a socket's may have only 107 bytes.
        kernel, executor = KernelManager(transport="ipc", ip="kernel"), sendoff.Executor("logs")
        kernel.start_kernel()
        try:
            check(kernel, executor)
        finally:
            kernel.shutdown_kernel(now=True)
            for job in executor.jobs():
                job.cancel()


if __name__ == "__main__":
    main()
