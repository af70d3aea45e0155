"""Working through ssh, with a real sshd that the client starts itself."""

import os
import subprocess
from pathlib import Path

import pytest

import sendoff

SSHD = "/usr/sbin/sshd"


@pytest.mark.slurm
def test_a_pipeline_runs_through_a_login(python, here, monkeypatch):
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    server = f"HostKey {here}/host\nAuthorizedKeysFile {here}/user.pub\nStrictModes no\nUsePAM no\n"
    Path("server").write_text(server + f"SetEnv SLURM_CONF={os.environ['SLURM_CONF']} HOME={here}/home\n")
    client = f"ProxyCommand {SSHD} -i -f {here}/server\nIdentityFile {here}/user\nUserKnownHostsFile {here}/known\n"
    Path("client").write_text(client + "StrictHostKeyChecking no\nLogLevel error\n")
    Path("home").mkdir()
    if os.geteuid() == 0:
        # Root's sshd needs this, and only its service would make it.
        os.makedirs("/run/sshd", 0o755, exist_ok=True)
    monkeypatch.setenv("SENDOFF_SSH", f"ssh -F {here}/client")
    script = """
        import sys, sendoff
        executor = sendoff.Executor(sys.argv[1], login="cluster")
        squares = executor.with_options(cache="squares", workers=1).map(lambda n: (n, n * n), [2, 3])
        total = executor.submit(lambda: sum(square for _, square in squares))
        print(total.result(), list(executor.attach(squares.id)), "<svg" in squares.plot(), total.info()["executor"])
    """
    assert python(script, here / "logs") == "13 [(2, 4), (3, 9)] True slurm"
    assert len(sendoff.Executor("logs").jobs()) == 2
