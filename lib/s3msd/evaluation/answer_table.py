"""Every method's predictions on a run's evaluation posts, as a table and as an HTML page."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from s3msd.config.paths import RunPaths
from s3msd.config.pipeline import PipelineConfig
from s3msd.evaluation import gather
from s3msd.evaluation.prediction_files import read_published_tables
from s3msd.records import read_posts
from s3msd.utils.errors import InputError
from s3msd.utils.images import encode_data_url, load_image
from s3msd.utils.io import read_json, write_atomically

THUMBNAIL_SIZE = 176
POST_COLUMNS = ["split", "id", "picture", "caption", "label"]
ANSWER_COLUMNS = [
    "method",
    "seed",
    "iteration",
    "prediction",
    "probability",
    "explanation",
    "right",
]


def build_answer_table(paths: RunPaths, every_seed: bool = False) -> pd.DataFrame:
    """Return a row per post, method and iteration, by default for each method's lowest seed."""
    params = read_run_params(paths)
    runs = gather.load_local_predictions(params, paths)
    runs |= gather.load_hosted_predictions(params, paths)
    keys = ["method", "seed", "iteration", "split", "id"]
    explanations = pd.concat(
        run.assign(method=method, seed=seed) for (method, seed), run in runs.items()
    )
    table = read_published_tables(paths.report_inputs / "predictions").drop(columns="label")
    table = table.merge(explanations[[*keys, "explanation"]], "left").fillna({"explanation": ""})
    if not every_seed:
        table = table[table["seed"] == table.groupby("method")["seed"].transform("min")]
    table = table.replace({"split": {"subset": "test"}})  # Hosted models use a subset of `test`.
    posts = pd.DataFrame(
        [
            (post.split, post.id, str(paths.base / post.picture), post.text, post.label)
            for post in read_posts(paths.data / "evaluation.jsonl")
        ],
        columns=POST_COLUMNS,
    )
    table = posts.merge(table.astype({"prediction": "Int64"}))
    is_correct = (table["prediction"] == table["label"]).fillna(False).astype(bool)
    return table.assign(right=is_correct)[POST_COLUMNS + ANSWER_COLUMNS]


def write_posts_page(table: pd.DataFrame, params: PipelineConfig, path: Path) -> None:
    """Write a page that embeds each image once, with `report.method` preselected."""
    table = table.assign(post=table.groupby(["split", "id"], sort=False).ngroup())
    table["picture"], images = pd.factorize(table["picture"])
    table["explanation"], explanations = pd.factorize(table["explanation"])

    def to_rows(frame: pd.DataFrame) -> object:
        return json.loads(frame.to_json(orient="values", double_precision=6))

    content = {
        "title": params.name,
        "method": params.report.method,
        "question": params.prompt.cue,
        "pictures": [encode_data_url(load_image(file), THUMBNAIL_SIZE) for file in images],
        "explanations": list(explanations),
        "posts": to_rows(table.drop_duplicates("post")[POST_COLUMNS]),
        "answers": to_rows(table[["post", *ANSWER_COLUMNS]]),
    }
    # Escape `<`, so that a caption cannot close the script element.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    template = Path(__file__).with_name("posts.html").read_text(encoding="utf-8")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(template.replace("{{data}}", data), encoding="utf-8")


def read_run_params(paths: RunPaths) -> PipelineConfig:
    """Validate each group separately, since a partial report may omit runs that others refer to."""
    path = paths.report_inputs / "run.json"
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a finished run, such as runs/scenes.")
    schemas: dict[str, Any] = {
        name: field.annotation for name, field in PipelineConfig.model_fields.items()
    }
    values = read_json(path)["params"]
    groups = {name: TypeAdapter(schemas[name]).validate_python(values[name]) for name in schemas}
    return PipelineConfig.model_construct(**groups)
