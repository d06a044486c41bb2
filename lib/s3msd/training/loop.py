"""One iteration's training: load the initial model, score π_ref, and minimize the objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from s3msd.config.settings import Settings
from s3msd.model.inference_config import build_inference_config
from s3msd.model.lora import create_adapter, load_adapter, save_adapter
from s3msd.model.vlm import VLM
from s3msd.records import Post
from s3msd.training.checkpoints import (
    delete_checkpoints,
    find_outdated_checkpoints,
    get_checkpoint_directory,
)
from s3msd.training.objective import Objective
from s3msd.training.sampler import build_batch_schedule
from s3msd.training.trainer import S3Trainer
from s3msd.training_sets import Example
from s3msd.utils.code_hash import hash_module_with_imports
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import derive_seed, hash_values
from s3msd.utils.plugins import hash_plugin_code
from s3msd.utils.progress import log_status

CODE_HASH = hash_module_with_imports(__name__)


@dataclass(frozen=True)
class Trained:
    objective: Objective
    adapter: Any
    """A PEFT model."""
    log: list[dict[str, float]]
    """Metrics per optimizer step. Only rank 0 has them."""
    checkpoint_directory: Path


def train(
    posts: list[Post],
    settings: Settings,
    iteration: int,
    examples: list[Example],
    adapter: str | Path | None = None,
    seed: int = 0,
    steps: int | None = None,
    callbacks: Callable[[Path], Sequence[Any]] = lambda _: (),
) -> Trained:
    """Train the previous `adapter`, or a new one. `steps` overrides the configured length.

    An interrupted run resumes from its checkpoint directory, which is passed to `callbacks`.
    """
    objective, model = load_initial_model(posts, settings, iteration, adapter, seed)
    shuffle_seed = derive_seed(seed, iteration)
    directory = get_checkpoint_directory(hash_training_inputs(objective, examples), shuffle_seed)
    if not directory.exists() and find_outdated_checkpoints(directory):
        log_status(
            "Starting from step 1: this stage's checkpoint has different settings, code, posts or "
            "process count. It is deleted when this training finishes."
        )
    log = fit_adapter(
        model, objective, examples, shuffle_seed, directory, steps, callbacks(directory)
    )
    return Trained(objective, model, log, directory)


def save(trained: Trained, folder: str | Path) -> Path:
    """Write an adapter that `load` opens, and that the next iteration can start from."""
    objective = trained.objective
    metadata = {}
    # A baseline whose input is not just the post's image cannot run standalone inference.
    if all(type(post) is Post for post in objective.posts.values()):
        metadata = build_inference_config(objective.settings, objective.vlm.revision)
    save_adapter(objective.vlm, trained.adapter, Path(folder), metadata)
    delete_checkpoints(trained.checkpoint_directory)
    return Path(folder)


def load_initial_model(
    posts: list[Post], settings: Settings, iteration: int, adapter: str | Path | None, seed: int
) -> tuple[Objective, Any]:
    vlm = VLM(settings.model, settings.compute.feature_cache_gb)
    if settings.train.restart and iteration > 1:
        adapter = None
    if initial_adapter := adapter or settings.model.adapter:
        model = load_adapter(vlm, Path(initial_adapter), trainable=True)
        if settings.train.projector != (vlm.projector is not None):
            raise InputError(
                f"train.projector: training continues {initial_adapter}, whose layers cannot "
                f"change. Set it to {str(not settings.train.projector).lower()} to match."
            )
    else:
        model = create_adapter(vlm, settings.train, seed)
    return Objective(vlm, settings, posts), model


def fit_adapter(
    adapter: Any,
    objective: Objective,
    examples: list[Example],
    seed: int,
    checkpoint_directory: Path,
    steps: int | None = None,
    callbacks: Sequence[Any] = (),
) -> list[dict[str, float]]:
    """Train `adapter` in place, and return the metrics of each step."""
    examples = objective.select_examples(examples)
    if not examples:
        log_status("No post is in any of this method's training sets, so the adapter is unchanged.")
        return []
    config = objective.settings.train
    sample_count = steps * config.batch_size if steps else config.count_samples(len(examples))
    strata = [example.stratum for example in examples]
    batches = build_batch_schedule(strata, sample_count / len(examples), config.batch_size, seed)

    directory = checkpoint_directory / f"{len(batches)}-steps"
    trainer = S3Trainer(adapter, objective, examples, batches, seed, directory, callbacks)
    trainer.precompute_reference_log_probs()
    return trainer.run_training()


def hash_training_inputs(objective: Objective, examples: list[Example]) -> str:
    """Hash all inputs of a training run, except its seed and step count.

    A loss that applies to no example is excluded, so two methods can have the same hash.
    """
    settings = objective.settings
    loss_names = {name for example in examples for name in objective.get_applicable_terms(example)}
    return hash_values(
        CODE_HASH,
        hash_plugin_code(settings.code),
        objective.vlm.identity,
        settings.model_dump(include={"model", "prompt", "explains", "train", "options"}),
        settings.guards.weight_answer,
        {name: settings.losses[name] for name in sorted(loss_names)},
        [(example, objective.posts[example.right.id]) for example in examples],
    )
