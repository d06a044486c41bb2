"""`make sweep`: generate a pipeline per grid point, and tabulate their validation metrics."""

import re
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from s3msd.config.loading import read_yaml
from s3msd.config.paths import RunPaths
from s3msd.pipeline.profiles import expand_iterations, merge_configs, write_pipeline
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_values
from s3msd.utils.io import read_json

VALIDATION_ONLY = {"evaluate": {"splits": ["valid"]}, "runs": {"hosted": [], "compared": []}}
GridPoint = dict[str, Any]
"""One value for each swept parameter."""


def parse_grid(settings: str) -> list[GridPoint]:
    """Return the Cartesian product of `a.b=1,2 c.d=x,y`. Values are parsed as YAML."""
    leading_text, *pairs = re.split(r"(?:^|\s+)([\w.-]+)=", settings.strip())
    try:
        value_lists = [YAML(typ="safe").load(f"[{values}]") for values in pairs[1::2]]
    except YAMLError:
        value_lists = []
    if (
        leading_text
        or not value_lists
        or not all(value_lists)
        or len(set(pairs[::2])) < len(value_lists)
    ):
        raise InputError(
            f"SET: {settings!r} cannot be parsed. List each key once, with its values, such as "
            'SET="train.learning_rate=2e-4,1e-3 focus.sigma=90,400".'
        )
    return [dict(zip(pairs[::2], values, strict=True)) for values in product(*value_lists)]


def generate_point_pipeline(point: GridPoint, pipeline: Path) -> Path:
    """Write a uniquely named pipeline for `point`, which evaluates only the validation split."""
    values = read_yaml(pipeline / "params.yaml")
    for key, value in point.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge_configs(values, expand_iterations(value, "SET"))
    name_parts = [
        re.sub(r"[^\w.]+", "_", str(value), flags=re.ASCII)[:12] for value in point.values()
    ]
    name = "-".join([values["name"], *name_parts, hash_values(point)[:4]])
    return write_pipeline(
        merge_configs(values, VALIDATION_ONLY) | {"name": name}, "SET or the profile"
    )


def build_sweep_table(points: list[GridPoint], pipelines: list[Path]) -> pd.DataFrame:
    """Tabulate each trained method's final validation macro-F1 (BLEU-4 for single-class data)."""
    rows = []
    for point, pipeline in zip(points, pipelines, strict=True):
        metrics = read_json(RunPaths(pipeline.name).report / "metrics.json")
        row = {key: str(value) for key, value in point.items()}
        for method, by_split in metrics.items():
            [score] = by_split["valid"].values()
            row[method] = f"{score:.1f}"
        rows.append(row | {"run": pipeline.name})
    return pd.DataFrame(rows)
