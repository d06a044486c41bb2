"""A run's bootstrap data as one table."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from s3msd.config.paths import RunPaths
from s3msd.evaluation.answer_table import read_run_params
from s3msd.records import Response, read_posts, read_responses
from s3msd.training_sets import read_examples
from s3msd.utils.redaction import redact_private_values


def build_response_table(paths: RunPaths) -> pd.DataFrame:
    """Return one row per response of each iterated run, with its training set membership."""
    params = read_run_params(paths)
    rows = [
        row
        for run in params.runs.iterated
        for row in _build_rows(paths, run.method, run.seed, params.iterations)
    ]
    return pd.DataFrame(rows)


def _build_rows(
    paths: RunPaths, method: str, seed: int, iterations: range
) -> Iterator[dict[str, Any]]:
    directories = [paths.get_sets_directory(method, seed, iteration) for iteration in iterations]
    examples = [
        example for path in directories for example in read_examples(path / "examples.jsonl")
    ]
    training_sets: dict[str, set[Response]] = {
        "self_training": {example.right for example in examples if example.kept},
        "self_calibrating": {
            response
            for example in examples
            if example.wrong
            for response in (example.right, example.wrong)
        },
        "self_focusing": {example.right for example in examples if example.noised},
    }
    posts = {post.id: post for post in read_posts(paths.data / "train.jsonl")}
    for response in read_responses(directories[-1] / "history.jsonl"):
        post = posts[response.id]
        yield {
            "method": method,
            "seed": seed,
            "id": post.id,
            "picture": redact_private_values(post.picture),
            "caption": post.text,
            "label": post.label,
            "iteration": response.iteration,
            "sample": response.sample,
            "explanation": response.explanation,
            "answer": response.answer,
            "probability": response.probability,
        } | {name: response in responses for name, responses in training_sets.items()}
