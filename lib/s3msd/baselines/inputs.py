"""Inputs and inference for each method. The paper's baselines differ in inputs or in model."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from s3msd.baselines import multi_view
from s3msd.baselines.clip_encoder import FrozenClipEncoder
from s3msd.config.pipeline import PipelineConfig
from s3msd.config.settings import Turn
from s3msd.generation.batching import generate_responses
from s3msd.model.lora import load_model
from s3msd.records import DescribedPost, Post, PostWithDemonstration, Response, filter_split
from s3msd.utils import distributed, hardware
from s3msd.utils.errors import InputError
from s3msd.utils.progress import create_progress_bar


def prepare_baseline_inputs(
    method: str | None,
    params: PipelineConfig,
    posts: list[Post],
    train_posts: list[Post],
    launch: distributed.Launcher,
) -> list[Post]:
    """Add a demonstration or a description to each post, if `method` uses one."""
    if not method or not (params.methods[method].retrieves or params.methods[method].description):
        return posts
    indexed_posts = launch(lambda: prepare_baseline_shard(method, params, posts, train_posts))
    return [post for _, post in sorted(indexed_posts)]


def predict_shard(
    method: str | None,
    params: PipelineConfig,
    adapter: Path | None,
    iteration: int,
    posts: list[Post],
) -> list[tuple[str, Response, str]]:
    """Return `(split, response, precision)` for each post in this rank's shard."""
    names = dict.fromkeys(str(post.split) for post in posts)
    splits = {name: filter_split(posts, name) for name in names}
    if method and adapter and params.methods[method].classifier:
        return multi_view.classify_shard(params, method, adapter, splits)
    vlm = load_model(params.model, params.compute.feature_cache_gb, adapter)
    prompt = params.get_prompt(method)
    batch_size = params.compute.generation_batch
    return [
        (split, response, vlm.precision)
        for split, split_posts in splits.items()
        for response in generate_responses(
            vlm, prompt, split_posts, batch_size, iteration, description=split.title()
        )
    ]


def prepare_baseline_shard(
    method: str, params: PipelineConfig, posts: list[Post], train_posts: list[Post]
) -> list[tuple[int, Post]]:
    """Return `(index, prepared post)` for each post in this rank's shard."""
    method_config = params.methods[method]
    shard = list(distributed.get_rank_shard(list(enumerate(posts))))
    if method_config.retrieves:
        shard = list(retrieve_demonstrations(FrozenClipEncoder(params, method), shard, train_posts))
    if method_config.description:
        shard = describe_images(params, method_config.description, posts)
    hardware.release_memory()
    return shard


def retrieve_demonstrations(
    encoder: FrozenClipEncoder, posts: list[tuple[int, Post]], train_posts: list[Post]
) -> Iterator[tuple[int, Post]]:
    """Retrieve the training post with the highest text plus image cosine (Tang et al. 2024)."""

    def embed_post(post: Post) -> torch.Tensor:
        bar.update()
        return torch.cat([torch.nn.functional.normalize(rows[0], dim=0) for rows in encoder(post)])

    with create_progress_bar("Retrieving", len(train_posts) + len(posts)) as bar:
        embeddings = torch.stack([embed_post(post) for post in train_posts])
        for index, post in posts:
            ranking = (embeddings @ embed_post(post)).argsort(descending=True)
            nearest = (train_posts[row] for row in ranking)
            # Exclude the post and its duplicates, which would leak the label.
            key = (post.digest, post.text)
            example = next((other for other in nearest if (other.digest, other.text) != key), None)
            if example is None:
                raise InputError("retrieval: all training posts are the same. Add others.")
            yield index, PostWithDemonstration(**_get_post_fields(post), example=example)


def describe_images(
    params: PipelineConfig, turn: Turn, posts: list[Post]
) -> list[tuple[int, Post]]:
    """Describe each image with the untrained model, without the caption."""
    vlm = load_model(params.model, params.compute.feature_cache_gb, None)
    prompt = params.prompt.model_copy(update={"turns": [turn], "answer_first": False})
    files = {post.digest: post.picture for post in posts}
    image_posts = [Post(digest, None, "", None, file, digest) for digest, file in files.items()]
    responses = generate_responses(
        vlm, prompt, image_posts, params.compute.generation_batch, description="Describing"
    )
    descriptions = {response.id: response.explanation for response in responses}
    return [
        (index, DescribedPost(**_get_post_fields(post), description=descriptions[post.digest]))
        for index, post in enumerate(posts)
        if post.digest in descriptions
    ]


def _get_post_fields(post: Post) -> dict[str, Any]:
    return {field.name: getattr(post, field.name) for field in fields(Post)}
