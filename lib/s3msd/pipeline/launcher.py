"""Run a function from a notebook in every process of a launcher, such as torchrun."""

import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import cloudpickle

from s3msd.config.settings import SharedConfig
from s3msd.pipeline.signals import GRACE_SECONDS
from s3msd.utils.distributed import Launcher
from s3msd.utils.errors import InputError, translate_oom_error
from s3msd.utils.io import CACHE_DIRECTORY
from s3msd.utils.progress import get_terminal_stream


def launch_distributed[T](
    job: Callable[[], list[T]], launcher: str | None, wait_for_checkpoint: bool = False
) -> list[T]:
    """Call `job` in each process that `launcher` starts, and concatenate the returned lists.

    If `launcher` is None, call it in this process. Set `wait_for_checkpoint` if `job` saves a
    checkpoint on SIGTERM: the notebook then waits for it to exit.
    """
    if launcher is None:
        os.environ.pop("LOCAL_RANK", None)  # If a cluster set it, the trainer would use DDP.
        try:
            return job()
        except RuntimeError as error:
            if oom_error := translate_oom_error(error):
                raise oom_error from None
            raise
    command = shlex.split(os.path.expandvars(launcher))
    (CACHE_DIRECTORY / "jobs").mkdir(parents=True, exist_ok=True)
    # Other nodes share the project directory, but not this node's /tmp.
    with tempfile.TemporaryDirectory(
        dir=CACHE_DIRECTORY / "jobs", ignore_cleanup_errors=True
    ) as temporary_path:
        job_directory = Path(temporary_path).absolute()
        (job_directory / "job").write_bytes(cloudpickle.dumps(job))
        exit_code = _run_launcher(
            [*command, "-m", "s3msd.pipeline.worker", str(job_directory)], wait_for_checkpoint
        )
        # The earliest error usually caused the other ranks' errors.
        error_files = job_directory.glob("error-*")
        if error_file := min(error_files, key=lambda path: path.stat().st_mtime_ns, default=None):
            raise pickle.loads(error_file.read_bytes())
        results = [
            pickle.loads(path.read_bytes()) for path in sorted(job_directory.glob("result-*"))
        ]
    if exit_code or not results or any(world_size != len(results) for world_size, _ in results):
        hint = "Check compute.launcher, and that the GPUs it requests are available."
        if exit_code == -signal.SIGKILL:
            hint = "If memory ran out, lower compute.micro_batch or compute.generation_batch."
        raise InputError(
            f"`{shlex.join(command)}` exited with status {exit_code} and {len(results)} "
            f"results; its output is in the terminal. {hint}"
        )
    return [item for _, items in results for item in items]


def create_launcher(params: SharedConfig) -> Launcher:
    return partial(launch_distributed, launcher=params.compute.launcher)


def _run_launcher(command: list[str], wait_for_checkpoint: bool) -> int:
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(GRACE_SECONDS),  # Lets workers save a checkpoint.
    }
    output = None if get_terminal_stream() is sys.stderr else get_terminal_stream()
    try:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    except FileNotFoundError:
        raise InputError(f"compute.launcher: there is no command {command[0]!r}.") from None
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return process.wait()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and the stage each send one.
        process.terminate()  # It is still running if `wait` was interrupted.
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS if wait_for_checkpoint else 0)
        signal.signal(signal.SIGTERM, previous_handler)
