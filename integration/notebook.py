"""Runs examples/notebook/sweep.ipynb in a real kernel that is restarted after the submission.

Usage: notebook.py PATH-OF-SENDOFF. The executor is the one that SENDOFF_EXECUTOR names.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import nbformat
from jupyter_client.manager import KernelManager

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "notebook"
ITEMS = 12
PATIENCE = 240


def sendoff(*arguments: str) -> list[Any]:
    lines = subprocess.run(["sendoff", "--json", *arguments], check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in lines.splitlines()]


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
            shown[name] = next((m["content"]["data"] for m in messages if m["msg_type"] == "execute_result"), {})
        return shown
    finally:
        client.stop_channels()


def check(kernel: KernelManager) -> None:
    notebook = json.loads(Path("sweep.ipynb").read_text())
    nbformat.validate(notebook)
    cells = {cell["id"]: "".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"}
    process = {"process": "__import__('os').getpid()"}

    before = execute(kernel, process | {name: cells[name] for name in ("setup", "submit")})
    [sweep] = sendoff("ls")
    assert sweep["state"] == "held", sweep
    kernel.restart_kernel(now=True)
    sendoff("release", sweep["id"])
    table = {"table": "results[results.state == 'completed'].dropna(axis=1).shape"}
    after = execute(kernel, process | cells | table)

    assert before["process"] != after["process"], "the kernel was not restarted"
    assert before["submit"] == after["submit"] == {"text/plain": repr(sweep["id"])}
    [sweep] = sendoff("ls")
    assert (sweep["state"], sweep["attempts"]) == ("completed", ITEMS), sweep
    # The id, the index, the state, two inputs and two results.
    assert after["table"]["text/plain"] == f"({ITEMS}, 7)", after["results"]["text/plain"]
    titles = ElementTree.fromstring(after["timeline"]["image/svg+xml"]).findall(".//{*}title")
    assert sum((title.text or "").startswith("completed") for title in titles) == ITEMS
    print(after["losses"]["text/plain"])


def main() -> None:
    with tempfile.TemporaryDirectory(dir=os.environ.get("SENDOFF_IT_FOLDER")) as scratch:
        os.environ["PATH"] = f"{Path(sys.argv[1]).resolve().parent}:{os.environ['PATH']}"
        os.environ.update(SENDOFF_FOLDER="logs", SENDOFF_PROFILE="default", IPYTHONDIR=scratch, XDG_CONFIG_HOME=scratch)
        os.chdir(shutil.copytree(EXAMPLE, Path(scratch, "notebook"), ignore=shutil.ignore_patterns("logs")))
        # Held, so that the sweep is sure to be unfinished when the kernel is killed.
        Path("sendoff.toml").write_text("profile.default.hold = true\n")
        Path("sendoff.toml").chmod(0o644)
        # A relative path, since a socket's may have only 107 bytes.
        kernel = KernelManager(transport="ipc", ip="kernel")
        kernel.start_kernel()
        try:
            check(kernel)
        finally:
            kernel.shutdown_kernel(now=True)
            for job in sendoff("ls"):
                sendoff("cancel", job["id"])
            sendoff("gc", "--older-than", "0s")


if __name__ == "__main__":
    main()
