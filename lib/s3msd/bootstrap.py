"""Eq. 1: the model explains and answers every training post."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from s3msd import guards
from s3msd.config.settings import AnswerMode, SharedConfig
from s3msd.generation.batching import generate_responses, merge_rank_responses
from s3msd.generation.choices import resample_choices_for_label, sample_choices
from s3msd.model.lora import load_model
from s3msd.records import Post, Response, get_labels
from s3msd.utils import distributed


def bootstrap(
    posts: list[Post],
    settings: SharedConfig,
    iteration: int = 1,
    history: Sequence[Response] = (),
    adapter: str | Path | None = None,
    seed: int = 0,
    launch: distributed.Launcher = distributed.run_locally,
) -> list[Response]:
    """Eq. 1: sample this iteration's responses from the model with the latest `adapter`.

    `history` holds the earlier iterations' responses. `launch` may distribute the generation.
    """
    labels = get_labels(posts)
    config = settings.bootstrap

    def generate_shard() -> list[Response]:
        return generate_responses(
            load_model(settings.model, settings.compute.feature_cache_gb, adapter),
            settings.prompt,
            posts,
            settings.compute.generation_batch,
            iteration,
            config if settings.guards.sample else None,
            seed,
            f"Bootstrap {iteration}",
            history=history,
        )

    responses = merge_rank_responses(launch(generate_shard), posts, config.samples)
    answer_mode = settings.prompt.answer_mode
    if answer_mode is AnswerMode.CHOICES:
        responses = sample_choices(responses, settings.guards, seed, config.temperature)
    elif answer_mode is AnswerMode.CUE:
        positive_rate = sum(labels.values()) / len(labels)
        responses = guards.sample_answers(responses, positive_rate, settings.guards, seed)

    correct_ids = {response.id for response in responses if response.answer == labels[response.id]}
    failed = [post for post in posts if post.id not in correct_ids]
    if config.rationalise and failed:
        hinted = launch(lambda: generate_rationalizations(failed, settings, responses, adapter))
        responses += sorted(hinted, key=lambda response: response.id)
    if settings.guards.fit_label:
        responses += resample_choices_for_label(responses, labels, seed, config.temperature)
    return responses


def generate_rationalizations(
    posts: list[Post],
    settings: SharedConfig,
    history: list[Response],
    adapter: str | Path | None = None,
) -> list[Response]:
    """Retry `posts` with the label as a hint, as in STaR. Return only the correct responses."""
    vlm = load_model(settings.model, settings.compute.feature_cache_gb, adapter)
    sample_index = max(response.sample for response in history) + 1
    responses = []
    for label in (0, 1):
        hinted = generate_responses(
            vlm,
            settings.prompt.add_hint(label),
            [post for post in posts if post.label == label],
            settings.compute.generation_batch,
            history[0].iteration,
            description="Rationalizing",
            history=history,
        )
        responses += [response for response in hinted if response.answer == label]
    return [replace(response, sample=sample_index) for response in responses]
