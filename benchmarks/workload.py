"""The iteration that every recipe runs: the same settings, posts, responses and steps."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from s3msd.config.loading import read_yaml, validate_params
from s3msd.config.pipeline import PipelineConfig
from s3msd.data.loading import load_dataset
from s3msd.gpu_check import random_model
from s3msd.perturb.focusing_set import perturb_images
from s3msd.pipeline.profiles import merge_configs
from s3msd.records import Post, Response
from s3msd.training_sets import Example, merge_training_sets
from s3msd.utils.hashing import hash_file
from s3msd.utils.images import load_image

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Workload:
    params: PipelineConfig
    posts: list[Post]
    examples: list[Example]


def load_benchmark_params(**overrides: Any) -> PipelineConfig:
    defaults = read_yaml(ROOT / "params.yaml")
    values = merge_configs(defaults, read_yaml(ROOT / "benchmarks/settings.yaml"))
    return validate_params(merge_configs(values, overrides), "the benchmark")


def write_profile_model(profile: PipelineConfig, directory: Path) -> dict[str, Any]:
    """Write random weights in the shape of a profile's model, and return the overrides for it."""
    benchmark_prompt = load_benchmark_params().prompt
    profile = profile.model_copy(update={"prompt": benchmark_prompt})
    random_model.write_config_and_processor(profile, directory)
    random_model.write_weights(directory)
    sizes = {
        "model": {"picture_size", "precision"},
        "train": {"batch_size", "lora_rank", "lora_alpha", "learning_rate"},
        "compute": {"generation_batch", "micro_batch", "activation_checkpointing"},
    }
    return merge_configs(profile.model_dump(include=sizes), {"model": {"name": str(directory)}})


def make_workload(post_count: int, directory: Path, **overrides: Any) -> Workload:
    """All posts are selected, and a third are ambiguous, as real posts are from iteration 2."""
    params = load_benchmark_params(**overrides)
    scenes = load_dataset(str(ROOT / "data/scenes"), directory / "scenes").posts
    posts = [
        _write_unique_image(scenes[index % len(scenes)], index, directory)
        for index in range(post_count)
    ]

    def build_response(post: Post, explanation: str, answer: int) -> Response:
        return Response(post.id, 1, 0, (explanation,), 0.0, answer)

    # Fixed responses, since sampled ones would differ between the recipes.
    correct = {post.id: build_response(post, post.explanation, post.label or 0) for post in posts}
    ambiguous = {
        post.id: (correct[post.id], build_response(post, other.explanation, 1 - (post.label or 0)))
        for post, other in zip(posts[::3], posts[1::3], strict=False)
    }
    perturbed = perturb_images(
        posts[::3], posts, params.focus, params.model, 0, directory / "noised"
    )
    examples = [
        replace(example, noised=perturbed.get(example.right.id))
        for example in merge_training_sets(correct, ambiguous)
    ]
    return Workload(params, posts, examples)


def _write_unique_image(post: Post, index: int, directory: Path) -> Post:
    """Built-in posts share images, which would favor our feature cache. Real posts do not."""
    image = load_image(post.picture)
    image_path = directory / f"{index}.png"
    image.putpixel((0, 0), tuple(index.to_bytes(3)))
    image.save(image_path)
    return replace(post, id=str(index), picture=str(image_path), digest=hash_file(image_path))
