"""`s3msd predict` on a table: one output row for each input row."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import pandas as pd

from s3msd.data.loading import load_prediction_rows
from s3msd.data.table_reader import read_table
from s3msd.data.table_writer import write_table
from s3msd.predictor import Predictor
from s3msd.records import Post
from s3msd.utils.errors import InputError

REQUIRED_COLUMNS = ["id", "prediction", "probability", "explanation"]
OPTIONAL_COLUMNS = ["label", "split", "caption_note"]


def predict_table(
    predictor: Predictor,
    source: str,
    output: Path,
    columns: Mapping[str, str],
    encoding: str | None,
    labels: Mapping[str, Iterable[object]],
    image_directory: str | None = None,
) -> pd.DataFrame:
    """Cache finished batches next to `output`, so that an interrupted run resumes."""
    cache_directory = output.with_name(f".{output.name}.unfinished")
    image_cache = cache_directory / "pictures"
    rows = list(
        load_prediction_rows(
            source, image_cache, columns, encoding, labels, image_directory, predictor.check_caption
        )
    )
    has_labels = any(row[1] is not None for row in rows)
    if output.exists() and not _can_overwrite(output, has_labels):
        shutil.rmtree(cache_directory, ignore_errors=True)
        raise InputError(
            f"{output} exists, and overwriting it would lose data. Name a new file after -o."
        )
    posts = [post for *_, post in rows if isinstance(post, Post)]
    responses = iter(predictor._generate_responses(posts, cache_directory, "Predicting"))

    def build_row(id_: str, label: int | None, split: str | None, post: Post | str) -> list[object]:
        if isinstance(post, str):
            return [id_, None, None, f"Not answered. {post}", label, split, None]
        response, note = next(responses)
        outputs = response.answer, response.probability, response.explanation
        return [id_, *outputs, label, split, note or None]

    table = pd.DataFrame(
        [build_row(*row) for row in rows], columns=REQUIRED_COLUMNS + OPTIONAL_COLUMNS
    ).astype({"prediction": "Int64", "label": "Int64"})
    empty_columns = [name for name in OPTIONAL_COLUMNS if table[name].isna().all()]
    write_table(output, table.drop(columns=empty_columns))
    shutil.rmtree(cache_directory, ignore_errors=True)
    return table


def _can_overwrite(path: Path, has_labels: bool) -> bool:
    """Return whether `path` is empty, or an output with no added labels, columns or sheets."""
    empty_contents = (b"", ",".join(REQUIRED_COLUMNS).encode())
    if path.is_file() and path.read_bytes()[:100].strip() in empty_contents:
        return True
    with suppress(InputError, OSError, StopIteration):
        header = next(read_table(path, {}, required_column="prediction")).table.header
        expected = REQUIRED_COLUMNS + (OPTIONAL_COLUMNS if has_labels else OPTIONAL_COLUMNS[1:])
        one_sheet = path.suffix.lower() != ".xlsx" or len(pd.read_excel(path, None, nrows=0)) == 1
        return one_sheet and header[:4] == REQUIRED_COLUMNS and set(header) <= set(expected)
    return False
