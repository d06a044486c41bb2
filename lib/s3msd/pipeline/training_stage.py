"""Launch, track, save and cache the training of one stage."""

import shutil
from functools import partial
from pathlib import Path

import pandas as pd

from s3msd.config.paths import RunPaths
from s3msd.config.pipeline import PipelineConfig
from s3msd.config.settings import Settings
from s3msd.model.lora import WEIGHTS_NAME
from s3msd.model.vlm import VLM
from s3msd.pipeline.launcher import launch_distributed
from s3msd.pipeline.trackers import create_callbacks
from s3msd.records import Post
from s3msd.training.loop import hash_training_inputs, save, train
from s3msd.training.objective import Objective
from s3msd.training_sets import Example
from s3msd.utils.hashing import hash_file, hash_values
from s3msd.utils.io import CACHE_DIRECTORY, read_json, write_atomically, write_json
from s3msd.utils.progress import log_status

TrainingLog = list[dict[str, float]]


def train_and_save(
    params: PipelineConfig,
    paths: RunPaths,
    stage: tuple[str, int, int],
    settings: Settings,
    posts: list[Post],
    examples: list[Example],
    initial_adapter: Path | None = None,
    steps: int | None = None,
    has_references: bool = False,
) -> pd.DataFrame:
    """Write the adapter and the losses of `stage`, a `(method, seed, iteration)` tuple.

    If another run has trained on identical inputs, copy its adapter instead.
    """
    _, seed, iteration = stage
    adapter_directory = paths.out.get_adapter_directory(*stage)

    def run_training() -> TrainingLog:
        callback_factory = partial(
            create_callbacks, params.compute.trackers, paths.out.get_tracker_directory(*stage)
        )
        trained = train(
            posts, settings, iteration, examples, initial_adapter, seed, steps, callback_factory
        )
        trained.objective.vlm.has_seen_references |= has_references
        save(trained, adapter_directory)
        return trained.log

    adapter_hashes = [
        hash_file(Path(path, WEIGHTS_NAME))
        for path in (initial_adapter, settings.model.adapter)
        if path
    ]
    inputs_hash = hash_training_inputs(Objective(VLM(settings.model, 0), settings, posts), examples)
    cache_key = hash_values(inputs_hash, adapter_hashes, seed, iteration, steps, has_references)
    cache_file = CACHE_DIRECTORY / "trained" / f"{cache_key}.json"
    log = _copy_cached_adapter(cache_file, adapter_directory)
    if log is None:
        log = launch_distributed(run_training, params.compute.launcher, wait_for_checkpoint=True)
        weights_hash = hash_file(adapter_directory / WEIGHTS_NAME)
        write_json(
            cache_file,
            {"adapter": str(adapter_directory.resolve()), "weights": weights_hash, "log": log},
        )
    table = pd.DataFrame(log or {"step": [], "loss": []})
    with write_atomically(paths.out.get_losses_file(*stage)) as temporary_path:
        table.to_csv(temporary_path, index=False, float_format="%.6g")
    return table


def _copy_cached_adapter(cache_file: Path, adapter_directory: Path) -> TrainingLog | None:
    """Copy the adapter that `cache_file` points to, unless it was since deleted or replaced."""
    if not cache_file.exists():
        return None
    entry = read_json(cache_file)
    weights_file = Path(entry["adapter"], WEIGHTS_NAME)
    if not weights_file.exists() or hash_file(weights_file) != entry["weights"]:
        return None
    log_status("Another run has trained on identical inputs, so its adapter is copied.")
    with write_atomically(adapter_directory) as temporary_path:
        shutil.copytree(entry["adapter"], temporary_path, copy_function=shutil.copyfile)
    return list(entry["log"])
