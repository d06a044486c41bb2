"""The exceptions whose message is written for the user."""

import sys


class InputError(ValueError):
    """A setting or a file is invalid. The message names it and the fix."""

    def _render_traceback_(self) -> list[str]:
        """Make Jupyter show the message without a stack trace."""
        return [f"InputError: {self}"]


class AmbiguousInputError(InputError):
    """A table has two valid interpretations, so skipping rows cannot resolve the error."""


class ImageNotFoundError(InputError):
    """No file matches the image path in a cell."""


class UnknownEncodingError(InputError):
    """A text file is not Unicode, and its encoding cannot be detected reliably."""


class TrainingInterrupted(InputError):
    """Training received a stop signal, and saved a checkpoint."""


def translate_oom_error(error: Exception) -> InputError | None:
    """Return an `InputError` with the fix if `error` is a CUDA out-of-memory error, else None."""
    torch = sys.modules.get("torch")  # An unimported torch cannot have raised `error`.
    if not (torch and isinstance(error, torch.OutOfMemoryError)):
        return None
    return InputError(
        "The GPU ran out of memory. Lower compute.generation_batch or compute.micro_batch. The "
        "profile llava-16gb has every other setting that saves memory."
    )
