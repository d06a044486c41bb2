"""Read third-party predictions from any supported table format."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from s3msd.data import cells
from s3msd.data.table_reader import DELIMITED_SUFFIXES, Row, read_table
from s3msd.data.table_writer import unescape_formula
from s3msd.evaluation.prediction_files import PUBLISHED_COLUMNS
from s3msd.records import Post
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_jsonl
from s3msd.utils.progress import log_warning

LABEL_MAPPING = cells.build_label_mapping({})
parse_label = partial(cells.parse_label, label_mapping=LABEL_MAPPING)


def read_labeled_predictions(path: Path, split: str | None) -> pd.DataFrame:
    """Return the labels and predictions of `split`: by default the only split, or else `test`."""
    rows = _read_last_iteration(path)
    split = cells.normalize_split(split)
    splits = [cells.normalize_split(row.cells.get("split")) or "train" for row in rows]
    if split or len(set(splits)) > 1:
        split = split or "test"
        if split not in splits:
            names = ", ".join(sorted(set(splits)))
            raise InputError(
                f"{path} has no {split} rows. Name one of these with --split: {names}."
            )
        log_warning(f"Using the {split} split of {path}.")
        rows = [row for row, name in zip(rows, splits, strict=True) if name == split]
    _validate_unique_ids(rows)
    return _parse_columns(rows, "label", {"label": parse_label, "prediction": parse_label})


def _validate_unique_ids(rows: list[Row]) -> None:
    first_rows: dict[str, Row] = {}
    for row in rows:
        id_ = cells.parse_text(row.cells.get("id")).strip()
        if id_ and first_rows.setdefault(id_, row) is not row:
            raise InputError(
                f"{row.location}: the id {id_} is in row {first_rows[id_].number} too, and would "
                "count twice. Remove one, or make the ids unique."
            )


def _read_last_iteration(path: Path) -> list[Row]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    rows = list(read_table(path, {}, required_column="prediction"))
    if not rows:
        raise InputError(f"{path} has only a header.")
    for row in rows:
        row.check_conflicting_columns(LABEL_MAPPING)
    if "iteration" in rows[0].table.columns:
        parsers = {"iteration": cells.normalize_label}
        iterations = _parse_columns(rows, "iteration", parsers)["iteration"]
        if iterations.nunique() > 1:
            log_warning(f"Using the last iteration in {path}.")
            last = max(iterations, key=lambda digits: (len(digits), digits))
            rows = [row for row, value in zip(rows, iterations, strict=True) if value == last]
    if path.name.endswith("-candidates.jsonl"):
        log_warning(f"Using the verifier's choice among each post's candidates in {path}.")
        table = pd.DataFrame(read_jsonl(path, "candidates"))
        rows = [rows[index] for index in table.groupby(["split", "id"])["score"].idxmax()]
    return rows


def _parse_columns(
    rows: list[Row], required: str, parsers: Mapping[str, Callable[[object], object]]
) -> pd.DataFrame:
    """Parse the columns in `parsers`. Only `required` must be set: a refusal has no prediction."""
    table = []
    for row in rows:
        try:
            table.append({role: parse(row.cells.get(role)) for role, parse in parsers.items()})
            if row.error_message or table[-1][required] in (None, ""):
                raise InputError(row.error_message or f"it has no {required}; add one")
        except ValueError as error:
            raise InputError(f"{row.location}: {error}") from None
    return pd.DataFrame(table)


def join_to_posts(path: Path, posts: list[Post]) -> pd.DataFrame:
    """Join the predictions in `path` to the labeled `posts` of each split that it covers."""
    parsers: dict[str, Callable[[object], object]] = {
        "id": cells.parse_id,
        "split": cells.normalize_split,
        "label": parse_label,
        "prediction": parse_label,
        "probability": _parse_probability,
    }
    predictions = _parse_columns(_read_last_iteration(path), "id", parsers)
    predictions["split"] = predictions["split"].fillna("test")
    if path.suffix.lower() in DELIMITED_SUFFIXES:
        predictions["id"] = predictions["id"].map(unescape_formula)
    if row := _get_first_row(predictions[predictions.duplicated(["split", "id"])]):
        raise InputError(f"{path} lists {row.split} post {row.id} twice. Remove one.")
    rows = [(post.split, post.id, post.label) for post in posts]
    expected = pd.DataFrame(rows, columns=["split", "id", "label"])
    expected = expected[expected["split"].isin(predictions["split"])]
    if expected.empty:
        raise InputError(f"{path} has no split that this run scores. Name its split `test`.")
    table = expected.merge(
        predictions, "left", ["split", "id"], suffixes=("", "_file"), indicator=True
    )
    if row := _get_first_row(table[table["_merge"] == "left_only"]):
        raise InputError(f"{path} has no row for {row.split} post {row.id}. All are required.")
    file_labels = table["label_file"].fillna(table["label"])
    if row := _get_first_row(table[file_labels != table["label"]]):
        raise InputError(f"{path}: post {row.id} has another label in the dataset. Check the ids.")
    table = table.assign(iteration=0).reindex(columns=PUBLISHED_COLUMNS)
    return table.astype({"prediction": "Int64"})


def _parse_probability(cell: object) -> float:
    return float(cells.parse_text(cell).replace(",", ".") or "nan")


def _get_first_row(table: pd.DataFrame) -> Any:
    return next(table.itertuples(), None)
