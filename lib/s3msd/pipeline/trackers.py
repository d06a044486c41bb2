"""Log training losses to experiment trackers through the trainer's callbacks."""

import math
import os
import time
import uuid
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from s3msd.training.checkpoints import CHECKPOINT_PREFIX
from s3msd.utils import distributed
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_json, write_json

RENDER_INTERVAL_SECONDS = 10


def check_trackers(names: Sequence[str]) -> None:
    if missing := [name for name in names if not find_spec(name)]:
        raise InputError(
            f"compute.trackers: run `pip install {missing[0]}`, or remove that tracker."
        )


def create_callbacks(
    names: Sequence[str], log_directory: Path, checkpoint_directory: Path
) -> list[Any]:
    """Return callbacks that write to `log_directory` and resume from the latest checkpoint."""
    if distributed.get_rank() > 0:
        return []
    state_file = max(
        checkpoint_directory.glob(f"*/{CHECKPOINT_PREFIX}*/trainer_state.json"), default=None
    )
    history = (
        [row for row in read_json(state_file)["log_history"] if "loss" in row] if state_file else []
    )
    factories = {
        "dvclive": lambda: _create_dvclive_callback(log_directory, history),
        "tensorboard": lambda: _create_tensorboard_callback(log_directory, len(history)),
        "wandb": lambda: _create_wandb_callback(log_directory, checkpoint_directory),
    }
    return [factories[name]() for name in names]


def _create_dvclive_callback(log_directory: Path, history: list[dict[str, float]]) -> Any:
    os.environ.setdefault("DVC_STUDIO_OFFLINE", "true")  # Do not upload, even with a Studio login.
    from dvclive import Live
    from dvclive.utils import standardize_metric_name
    from transformers.integrations import DVCLiveCallback

    class OfflineLive(Live):
        last_render_time = -math.inf

        def make_report(self) -> None:
            """Throttle rendering: DVCLive would replot every curve at each step, synchronously."""
            if time.monotonic() > self.last_render_time + RENDER_INTERVAL_SECONDS:
                super().make_report()
                self.last_render_time = time.monotonic()

        def end(self) -> None:
            self.last_render_time = -math.inf
            super().end()

        def _init_dvc(self) -> None:
            """Skip the git lookup, which fails in a repository without commits."""

    live = OfflineLive(str(log_directory), report="html", save_dvc_exp=False, dvcyaml=None)
    # DVCLive's `resume` would keep the steps that were logged after the checkpoint.
    for row in map(dict, history):
        live.step = int(row.pop("step"))
        for name, value in row.items():
            live.log_metric(standardize_metric_name(name, "dvclive.huggingface"), value)
    live.step = len(history) + 1
    return DVCLiveCallback(live, log_model=False)


def _create_tensorboard_callback(log_directory: Path, completed_steps: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter
    from transformers.integrations import TensorBoardCallback

    return TensorBoardCallback(SummaryWriter(log_directory, purge_step=completed_steps + 1))


def _create_wandb_callback(log_directory: Path, checkpoint_directory: Path) -> Any:
    import wandb
    from transformers.integrations import WandbCallback

    path = checkpoint_directory / "wandb.json"
    if not path.exists():
        write_json(path, uuid.uuid4().hex)
    log_directory.mkdir(parents=True, exist_ok=True)
    project = os.environ.get("WANDB_PROJECT", "s3msd")
    wandb.init(
        project=project,
        group=log_directory.parent.name,
        name=log_directory.name,
        id=read_json(path),
        resume="allow",
        dir=log_directory,
    )

    class FinishingWandbCallback(WandbCallback):
        def on_train_end(self, *_: Any, **__: Any) -> None:
            wandb.finish()  # A stage's process exits without running its exit hooks.

    return FinishingWandbCallback()
