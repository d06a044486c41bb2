"""On a stop signal to any process of a run, save a checkpoint and then terminate every process.

Signals propagate down from `make` to the stage and its kernel, and up from a stage to DVC.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from types import FrameType

import psutil

GRACE_SECONDS = 120
"""The time that a process has to save a checkpoint, between SIGTERM and SIGKILL."""
OWNER_VARIABLE = "S3MSD_OWNER"
"""The PIDs of DVC and of the stage, and the project directory. Child processes inherit it."""
INTERRUPTED_STATUS = 130
KEEP_GOING_ARGUMENTS = {"s3msd.tasks", "--keep-going", "-k", "--ignore-errors"}
"""With any of these on its command line, DVC starts other stages after one has failed."""


def handle_stop_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # `nohup` ignores it.
        signal.signal(signal.SIGHUP, handler)


def stop_stage_and_raise(*_: object) -> None:
    """Handle a stop signal in the process that runs DVC, which propagates `KeyboardInterrupt`."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == os.getpgrp():  # The stage signals its own kernel.
                process.terminate()
    _wait_for_exit(descendants)
    raise KeyboardInterrupt


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exit with `INTERRUPTED_STATUS` on a stop signal, or when the stage's DVC process exits."""
    ancestors = psutil.Process().parents() if "DVC_STAGE" in os.environ else []
    dvc = next((ancestor for ancestor in ancestors if not is_in_stage(ancestor)), None)
    try:
        handle_stop_signals(signal.default_int_handler)
        if dvc:
            threading.Thread(target=_terminate_on_dvc_exit, args=[dvc], daemon=True).start()
            kill_orphaned_processes()
            os.environ[OWNER_VARIABLE] = f"{dvc.pid} {os.getpid()} {Path.cwd()}"
        yield
    except KeyboardInterrupt as interrupt:
        handle_stop_signals(lambda *_: None)
        # DVC ignores SIGINT while a stage runs, and would treat this exit as a failure.
        with suppress(psutil.Error):
            if dvc and KEEP_GOING_ARGUMENTS & set(dvc.cmdline()):
                dvc.terminate()
        message = str(interrupt) or "Interrupted. Run the same command again to resume."
        print(f"\n{message}", file=sys.stderr)
        sys.exit(INTERRUPTED_STATUS)


@contextmanager
def forward_stop_signals() -> Iterator[threading.Event]:
    """Forward a stop signal to the kernel as SIGTERM, and set the yielded event.

    A kernel that is training saves a checkpoint before it exits. A second Ctrl-C kills it. The
    context exits only after the processes that the kernel launched have exited.
    """
    stop_requested = threading.Event()
    descendants: list[psutil.Process] = []

    def forward_signal(signal_number: int, _: object) -> None:
        if not stop_requested.is_set():
            stop_requested.set()
            descendants.extend(psutil.Process().children(recursive=True))
            _send_signal(psutil.Process().children(), signal.SIGTERM)
        elif signal_number == signal.SIGINT:
            _send_signal(descendants, signal.SIGKILL)

    handle_stop_signals(forward_signal)
    try:
        yield stop_requested
    finally:
        _wait_for_exit(descendants)
        if not stop_requested.is_set():
            handle_stop_signals(signal.default_int_handler)


def kill_orphaned_processes() -> None:
    """Kill this project's kernels and workers whose DVC or stage process has exited.

    A process that was suspended, or is still saving, could otherwise write stale outputs.
    """
    processes = list(psutil.process_iter(["environ"]))
    running_pids = {str(process.pid) for process in processes if is_alive(process)}
    for process in processes:
        *owner_pids, directory = (
            (process.info["environ"] or {}).get(OWNER_VARIABLE, "").split(" ", 2)
        )
        if directory == str(Path.cwd()) and not running_pids.issuperset(owner_pids):
            _send_signal([process], signal.SIGKILL)


def terminate_with_launcher() -> None:
    """Send SIGTERM to this worker when its parent, or any ancestor up to DVC, has exited."""
    ancestors = psutil.Process().parents()
    stage_depth = len(list(takewhile(is_in_stage, ancestors)))

    def watch_ancestors() -> None:
        while all(map(is_alive, ancestors[: stage_depth + 1])):
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch_ancestors, daemon=True).start()


def is_in_stage(process: psutil.Process) -> bool:
    try:
        return "DVC_STAGE" in process.environ()
    except psutil.Error:
        return False


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)  # Another user's, with /proc restricted.


def _terminate_on_dvc_exit(dvc: psutil.Process) -> None:
    # If DVC exited before this stage looked for it, `dvc` is init, in another process group.
    with suppress(ProcessLookupError):
        while is_alive(dvc) and os.getpgid(dvc.pid) == os.getpgrp():
            time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_for_exit(processes: list[psutil.Process]) -> None:
    """Wait up to `GRACE_SECONDS` for `processes` to exit, and then kill them."""
    deadline = time.monotonic() + GRACE_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    _send_signal(processes, signal.SIGKILL)


def _send_signal(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
