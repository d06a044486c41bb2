"""S³-MSD: self-training, self-calibrating and self-focusing for multimodal sarcasm detection."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

    from s3msd.predictor import Predictor

# Hugging Face libraries report usage unless this is set before they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# On a bfloat16 CPU, bitsandbytes (imported by peft) would download and run an unpinned kernel.
# Point it at an empty path so that it uses its fallback, and suppress the warning.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def load(path: "str | os.PathLike[str]", batch: int | None = None) -> "Predictor":
    """Load an exported model, from a directory or a Hub repository, to call its `predict`.

    `batch` is the batch size. It defaults to the one used in evaluation.
    """
    from s3msd.predictor import Predictor  # It imports torch.

    return Predictor(path, batch)


def answers(run: "str | os.PathLike[str]", every_seed: bool = False) -> "DataFrame":
    """Return the rows of a run's `posts.html`: each method's answers to each evaluated post.

    `run` is a directory such as `runs/scenes`. Without `every_seed`, use each method's first seed.
    """
    from s3msd.config.paths import RunPaths
    from s3msd.evaluation.answer_table import build_answer_table

    return build_answer_table(RunPaths.from_run_directory(run), every_seed)


def load_responses(run: "str | os.PathLike[str]") -> "DataFrame":
    """Return the bootstrap data of a finished `run`, such as `runs/scenes`, a row per response."""
    from s3msd.config.paths import RunPaths
    from s3msd.evaluation.response_table import build_response_table

    return build_response_table(RunPaths.from_run_directory(run))
