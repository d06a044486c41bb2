"""A stage kills the orphaned processes of an earlier run of its project."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from s3msd.pipeline.signals import OWNER_VARIABLE, kill_orphaned_processes


@pytest.mark.parametrize(
    ("is_dvc_running", "clone", "expected_signal"),
    [(False, ".", signal.SIGKILL), (True, ".", signal.SIGTERM), (False, "other", signal.SIGTERM)],
)
def test_kill_orphaned_processes_kills_only_orphans_of_this_clone(
    is_dvc_running, clone, expected_signal
):
    exited = subprocess.Popen(["true"])
    exited.wait()
    dvc_pid = os.getpid() if is_dvc_running else exited.pid
    owner = f"{dvc_pid} {os.getpid()} {Path(clone).resolve()}"
    kernel = subprocess.Popen(["sleep", "60"], env=os.environ | {OWNER_VARIABLE: owner})
    kernel.send_signal(signal.SIGSTOP)

    kill_orphaned_processes()

    kernel.terminate()
    kernel.send_signal(signal.SIGCONT)
    assert kernel.wait() == -expected_signal
