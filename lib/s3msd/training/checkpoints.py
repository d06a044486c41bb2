"""Find and delete the checkpoint directories from which an interrupted training resumes."""

import os
import shutil
import uuid
from pathlib import Path

from s3msd.utils import distributed
from s3msd.utils.hashing import hash_values
from s3msd.utils.io import CACHE_DIRECTORY

CHECKPOINT_PREFIX = "complete-checkpoint-"
"""The trainer writes a checkpoint file by file. It gets this prefix once it is complete."""


def get_checkpoint_directory(input_hash: str, seed: int) -> Path:
    """Return the directory from which this training, and no other, resumes."""
    # Clones may share the cache, and a stage must not resume an interactive training.
    stage_hash = hash_values(Path.cwd(), os.environ.get("DVC_STAGE"))
    training_hash = hash_values(input_hash, seed, distributed.get_world_size())
    return CACHE_DIRECTORY / "training" / f"{stage_hash}-{training_hash}"


def find_outdated_checkpoints(checkpoint_directory: Path) -> list[Path]:
    """Return this DVC stage's checkpoint directories that were written for other inputs."""
    if "DVC_STAGE" not in os.environ:  # A script may have several trainings in progress.
        return []
    stage_hash = checkpoint_directory.name.partition("-")[0]
    directories = checkpoint_directory.parent.glob(f"{stage_hash}-*")
    return [directory for directory in directories if directory != checkpoint_directory]


def delete_checkpoints(checkpoint_directory: Path) -> None:
    """Delete the checkpoints of a finished training, and the outdated ones of its stage."""
    if distributed.get_rank() > 0:
        return
    outdated = find_outdated_checkpoints(checkpoint_directory)
    for directory in filter(Path.exists, [checkpoint_directory, *outdated]):
        # Rename first, so that a partially deleted checkpoint is never resumed.
        shutil.rmtree(directory.rename(directory.with_name(f".deleted-{uuid.uuid4().hex}")))
