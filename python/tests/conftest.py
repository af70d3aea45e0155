"""The tests run on the executor that SENDOFF_EXECUTOR names, and by default on the local one."""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import cloudpickle
import pytest

import sendoff

os.environ.setdefault("SENDOFF_EXECUTOR", "local")
PATIENCE = 120


def pytest_collection_modifyitems(items):
    """A test's functions travel whole, as those of a cell do."""
    for item in items:
        cloudpickle.register_pickle_by_value(item.module)
        if item.get_closest_marker("slurm") and "SENDOFF_IT_FOLDER" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the cluster of integration/run"))


@pytest.fixture
def here(monkeypatch):
    """A directory that the nodes share, with no profile in sight."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("SENDOFF_IT_FOLDER")) as path:
        monkeypatch.chdir(path)
        monkeypatch.setenv("XDG_CONFIG_HOME", path)
        yield Path(path)
        for verb in (["cancel", "--all"], ["gc", "--older-than", "0s"]):
            subprocess.run([sendoff._command.program(), "--folder", "logs", *verb], capture_output=True)
        os.chdir("/")
        # A supervisor writes its last lines after its job has ended.
        wait_until(lambda: subprocess.run(["rm", "-rf", path], capture_output=True).returncode == 0)
        os.mkdir(path)


@pytest.fixture
def executor(here):
    return sendoff.Executor("logs")


def wait_until(is_done):
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        assert time.monotonic() < deadline, "the deadline has passed"
        time.sleep(0.02)


@pytest.fixture
def until():
    return wait_until


@pytest.fixture
def python(here):
    """Runs a script in a new interpreter, and gives what it prints."""

    def run(script, *args, name="driver.py"):
        Path(name).write_text(textwrap.dedent(script))
        done = subprocess.run([sys.executable, name, *args], capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
