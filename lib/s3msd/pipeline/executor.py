"""Run a notebook with papermill, and translate its errors into short messages."""

import builtins
import logging
import tempfile
from pathlib import Path
from typing import Any

import papermill
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from s3msd.pipeline.fingerprints import STAGE_PARAMETERS
from s3msd.pipeline.signals import forward_stop_signals
from s3msd.utils import errors
from s3msd.utils.errors import InputError, TrainingInterrupted
from s3msd.utils.io import write_atomically


class AtomicNotebookWriter(papermill.iorw.LocalHandler):
    def write(self, buf: str, path: str) -> None:
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(buf, encoding="utf-8")


def execute_notebook(notebook: Path, output_path: Path, parameters: dict[str, Any]) -> None:
    """Execute `notebook` into `output_path`. Omitted `STAGE_PARAMETERS` are set to None."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    papermill.iorw.papermill_io.register(str(output_path), AtomicNotebookWriter())
    defaults = dict.fromkeys(sorted(STAGE_PARAMETERS & papermill.inspect_notebook(notebook).keys()))

    def raise_if_stop_requested(**_: object) -> None:
        if stop_requested.is_set():
            raise InterruptedError

    # Unlike a port, a socket in this directory is private to the user.
    with (
        forward_stop_signals() as stop_requested,
        tempfile.TemporaryDirectory() as socket_directory,
    ):
        try:
            papermill.execute_notebook(
                notebook,
                output_path,
                defaults | parameters,
                kernel_name="python3",
                progress_bar=False,
                # A graceful shutdown spends seconds unloading torch, and logs pending tasks.
                shutdown_kernel="immediate",
                on_cell_start=raise_if_stop_requested,
                config=Config(
                    KernelManager={"transport": "ipc", "ip": f"{socket_directory}/kernel"}
                ),
                # Progress bars must go to the terminal, not into the notebook.
                extra_arguments=["--IPKernelApp.capture_fd_output=False", "--log-level=CRITICAL"],
            )
        except Exception as error:
            raise _translate_error(error, output_path, stop_requested.is_set()) from None
    if stop_requested.is_set():
        raise KeyboardInterrupt


def _translate_error(error: Exception, output_path: Path, is_stop_requested: bool) -> BaseException:
    if isinstance(error, papermill.PapermillExecutionError):
        # The kernel is another process, so papermill has only the name of the exception's class.
        error_type = (vars(builtins) | vars(errors)).get(error.ename, Exception)
        if issubclass(error_type, TrainingInterrupted | KeyboardInterrupt):
            return KeyboardInterrupt(error.evalue)
        location = f"{output_path} has the traceback, in cell {error.exec_count}."
        is_expected = issubclass(error_type, InputError)
        error = InputError(
            error.evalue if is_expected else f"{error.ename}: {error.evalue}\n{location}"
        )
    elif isinstance(error, DeadKernelError):
        error = InputError(
            "The notebook's kernel was killed. If memory ran out, lower compute.micro_batch or "
            "compute.generation_batch."
        )
    return KeyboardInterrupt() if is_stop_requested else error
