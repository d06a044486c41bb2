"""Write progress bars to the terminal of `dvc repro`, not to executed notebooks."""

import os
import sys
import threading
from typing import TYPE_CHECKING, Any, TextIO

from s3msd.utils import distributed

if TYPE_CHECKING:
    from tqdm import tqdm


def get_terminal_stream() -> TextIO:
    """Return the terminal's stderr. In a stage, `sys.stderr` goes to the notebook."""
    return sys.__stderr__ if "DVC_STAGE" in os.environ and sys.__stderr__ else sys.stderr


def create_progress_bar(description: str | None, total: int) -> "tqdm[Any]":
    from tqdm import tqdm

    stream = get_terminal_stream()
    return tqdm(
        desc=description,
        total=total,
        file=stream,
        ncols=None if stream.isatty() else 130,
        bar_format="{l_bar}{bar:10}| {n}/{total} [{elapsed}<{remaining}{postfix}]",
        mininterval=0.5 if stream.isatty() else 20,
        disable=not (description and total) or distributed.get_rank() > 0,
    )


def use_thread_lock() -> None:
    """Replace tqdm's default lock, a named semaphore that leaks if the process is killed."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())


def log_status(message: str) -> None:
    """Print `message` on rank 0, and in a stage also to the terminal."""
    if distributed.get_rank() > 0:
        return
    print(message, flush=True)
    if get_terminal_stream() is not sys.stderr:
        print(message, file=get_terminal_stream(), flush=True)


def log_warning(message: str) -> None:
    print(message, file=get_terminal_stream(), flush=True)
