"""SIGINT and SIGTERM save a checkpoint and terminate every process, in a pseudo-terminal."""

import os
import signal
import sys
import time

import pexpect
import psutil
import pytest

from support.factories import build_two_process_launcher
from support.project import parse_stage_names

pytestmark = pytest.mark.slow
MAKE_COMMAND = ["make", "repro", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.installed"]
TRAIN_COMMAND = ["dvc", "repro", "--single-item", "first_train@run0-iteration0"]


@pytest.fixture
def spawn(project):
    """A function that spawns a command, in a project with two methods that train for hours."""
    runs = [{"method": method, "seed": 0} for method in ("s3", "star")]
    project.edit(
        train={"epochs": 10_000}, compute={"checkpoint_steps": 100_000}, runs={"iterated": runs}
    )
    yield lambda command: pexpect.spawn(
        command[0],
        command[1:],
        cwd=project.root,
        env=project.environment,
        encoding="utf-8",
        timeout=180,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    for process in project.list_processes():
        process.kill()


def assert_stopped(terminal, project):
    terminal.expect(pexpect.EOF, timeout=60)
    terminal.wait()
    assert terminal.exitstatus != 0
    assert parse_stage_names(terminal.before) == []
    assert project.list_processes() == []


def count_checkpoints(project):
    return len(list(project.root.glob(".cache/training/*/*/complete-checkpoint-*")))


@pytest.mark.parametrize(
    ("command", "signal_number"),
    [
        (MAKE_COMMAND, signal.SIGINT),
        (MAKE_COMMAND, signal.SIGTERM),
        (["dvc", "repro", "--keep-going"], signal.SIGINT),
    ],
    ids=["make-ctrl-c", "make-sigterm", "dvc-ctrl-c"],
)
def test_stop_request_saves_checkpoint_and_starts_no_stage(project, spawn, command, signal_number):
    # Like a user's shell, this one outlives the command, so that the terminal stays open.
    script = 'trap : INT; "$@"; status=$?; sleep 2; exit $status'
    terminal = spawn(["sh", "-c", script, "sh", *command])
    terminal.expect("Training:")
    if signal_number == signal.SIGINT:
        terminal.sendintr()
    else:
        psutil.Process(terminal.pid).children()[0].send_signal(signal_number)
    assert_stopped(terminal, project)
    assert "was saved. Run again to resume" in terminal.before
    assert "Traceback" not in terminal.before
    assert count_checkpoints(project) == 1


@pytest.mark.parametrize("delay_seconds", [0.02, 1.5])
@pytest.mark.parametrize("target", ["dvc", "stage"])
def test_sigterm_during_startup_terminates_stage(project, spawn, target, delay_seconds):
    terminal = spawn(["sh", "-c", '"$@"; status=$?; sleep 3; exit $status', "sh", *TRAIN_COMMAND])
    terminal.expect("> python")
    [dvc] = psutil.Process(terminal.pid).children()
    while not dvc.children():
        time.sleep(0.005)
    time.sleep(delay_seconds)
    for process in [dvc] if target == "dvc" else dvc.children(recursive=True)[:2]:
        process.terminate()
    assert_stopped(terminal, project)
    assert "Training:" not in terminal.before


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
def test_slurm_warning_signal_reaches_launched_trainers(project, spawn):
    project.edit(
        compute={"launcher": build_two_process_launcher()},
        runs={"iterated": [{"method": "s3", "seed": 0}]},
    )
    # Run the end of the batch script, from the `repro` command on.
    script = (project.root / "slurm/seed.sbatch").read_text().partition("# With --pull")[2]
    script = script.partition("\n")[2].replace(" --pull", "")
    terminal = spawn(["bash", "-ec", f"profile=tiny seed=0\n{script}"])
    terminal.expect("Training:")
    os.kill(terminal.pid, signal.SIGTERM)  # As `--signal=B:TERM` does.
    assert_stopped(terminal, project)
    assert count_checkpoints(project) == 1
