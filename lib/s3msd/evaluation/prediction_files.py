"""Read and write prediction files, which have one row per post."""

import re
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

import pandas as pd
from scipy.special import logit

from s3msd.data.table_writer import unescape_formula
from s3msd.records import RESPONSE_LIST, Post, Response
from s3msd.utils.io import read_jsonl, write_jsonl

PUBLISHED_COLUMNS = ["iteration", "split", "id", "label", "prediction", "probability"]
TEXT_COLUMNS = ["explanation", "replies", "options"]
"""These are not published, since they can quote third-party posts."""
RUN_FILE_PATTERN = r"([\w-]+)-seed(\d+)\.csv"


def build_prediction_table(posts: Iterable[Post], responses: Iterable[Response]) -> pd.DataFrame:
    get_outputs = attrgetter("answer", "probability", *TEXT_COLUMNS)
    rows = [
        (response.iteration, post.split, post.id, post.label, *get_outputs(response))
        for post, response in zip(posts, responses, strict=True)
    ]
    return pd.DataFrame(rows, columns=[*PUBLISHED_COLUMNS, *TEXT_COLUMNS])


def write_predictions(path: Path, table: pd.DataFrame, precision: str) -> None:
    write_jsonl(path, "predictions", table.to_dict("records"), precision=precision)


def read_predictions(path: Path) -> pd.DataFrame:
    return pd.DataFrame(
        read_jsonl(path, "predictions"), columns=[*PUBLISHED_COLUMNS, "explanation"]
    )


def read_predicted_responses(path: Path, split: str) -> list[Response]:
    return RESPONSE_LIST.validate_python(
        row | {"sample": 0, "log_odds": logit(row["probability"]), "answer": row["prediction"]}
        for row in read_jsonl(path, "predictions")
        if row["split"] == split
    )


def read_published_tables(directory: Path) -> pd.DataFrame:
    """Concatenate the `<method>-seed<N>.csv` files in `directory`, if any."""
    tables = []
    for path in sorted(directory.glob("*-seed*.csv")):
        if match := re.fullmatch(RUN_FILE_PATTERN, path.name):
            table = pd.read_csv(path, dtype={"id": str}, keep_default_na=False, na_values=[""])
            table["id"] = table["id"].map(unescape_formula)
            tables.append(table.assign(method=match[1], seed=int(match[2])))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
