"""Parse JSON, Arrow and xlsx files into rows of cells. `table_reader` assigns column roles."""

import ast
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from s3msd.data.columns import match_columns
from s3msd.utils.errors import InputError
from s3msd.utils.io import check_format

MAX_BYTES = 500_000_000
"""Parquet and Arrow files are exempt, because they can embed the images."""
TITLE_ROWS = 50

NumberedRows = Iterable[tuple[int, Sequence[Any]]]
"""Rows of cells, each with its line or row number as an editor or a spreadsheet displays it."""
LineReader = Callable[[], Iterator[str]]
"""Returns a new iterator over the lines of a text file."""
HeaderPredicate = Callable[[Sequence[Any]], bool]


class InvalidCell(str):
    """The error message for an unreadable cell. As a row's only cell, it applies to the row."""


def check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Save it as Parquet."
        )


def enumerate_lines(read_lines: LineReader) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each non-blank line, without its line ending."""
    return (
        (line_number, line.rstrip("\r\n"))
        for line_number, line in enumerate(read_lines(), 1)
        if line.strip()
    )


def read_json_rows(path: Path, read_lines: LineReader) -> NumberedRows:
    """Return the header and rows of a JSON or JSON Lines file."""
    if _is_json_lines(path, read_lines):
        parsed = [
            (row_number, _parse_json_line(line)) for row_number, line in enumerate_lines(read_lines)
        ]
    else:
        parsed = list(enumerate(_parse_json_document(path, read_lines), 1))

    records = []
    for row_number, record in parsed:
        if isinstance(record, dict) and str(record.get("format")).startswith("s3msd."):
            check_format(path, record, record["format"].removeprefix("s3msd."))
        else:
            records.append((row_number, record))
    names = list(
        {name: None for _, record in records if isinstance(record, dict) for name in record}
    )
    not_object_error = InvalidCell("each post must be an object with named keys")
    if records and not names:
        raise InputError(f"{path}, row {records[0][0]}: {not_object_error}.")

    def get_cells(record: Any) -> list[Any]:
        if isinstance(record, dict):
            return [record.get(name) for name in names]
        return [record if isinstance(record, InvalidCell) else not_object_error]

    return chain([(0, names)], ((row_number, get_cells(record)) for row_number, record in records))


def _is_json_lines(path: Path, read_lines: LineReader) -> bool:
    first_lines = [line.strip() for _, line in islice(enumerate_lines(read_lines), 2)]
    if not first_lines:
        return True
    is_object = [line.startswith("{") and line.endswith("}") for line in first_lines]
    if path.suffix.lower() == ".json":
        return is_object[0] and len(first_lines) > 1
    return any(is_object) and not first_lines[0].startswith("[")


def _parse_json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return InvalidCell(
            f"invalid JSON ({getattr(error, 'msg', 'too long or deep')}); correct it"
        )


def _parse_json_document(path: Path, read_lines: LineReader) -> list[Any]:
    text = "".join(read_lines())
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        reason = getattr(error, "msg", "too long or deep")
        raise InputError(f"{path}, line {line}: invalid JSON ({reason}). Correct it.") from None
    if isinstance(document, dict):
        return _extract_records(document)
    return document if isinstance(document, list) else [document]


def _extract_records(document: dict[str, Any]) -> list[Any]:
    """Return the rows of an object: records by id, pandas columns, a wrapped list or one post."""
    values = list(document.values())
    if not values or not all(isinstance(value, dict) for value in values):
        lists = [
            value
            for value in values
            if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        return lists[0] if len(lists) == 1 else [document]
    if match_columns(list(document), {}) and not match_columns(list(values[0]), {}):
        keys = dict.fromkeys(key for column in values for key in column)
        document = {
            key: {name: column.get(key) for name, column in document.items()} for key in keys
        }
        if list(keys) == list(map(str, range(len(keys)))):  # A default pandas index, not ids.
            return list(document.values())
    has_ids = "id" in match_columns(list(next(iter(document.values()))), {})
    return [record if has_ids else {"id": key} | record for key, record in document.items()]


def read_python_lists(read_lines: LineReader) -> NumberedRows:
    """Yield the rows of the original MMSD. Of two labels, the last is the human annotation."""
    yield 0, ["id", "text", "label"]
    for line_number, line in enumerate_lines(read_lines):
        try:
            id_, caption, *_, label = ast.literal_eval(line.strip())
            yield line_number, [id_, caption, label]
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            yield (
                line_number,
                [InvalidCell("expected a list such as ['id', 'text', 1]; correct it")],
            )


def read_arrow(path: Path) -> NumberedRows:
    """Yield the rows of a Parquet or `save_to_disk` file, with each `ClassLabel` as its name."""
    import pyarrow.parquet

    try:
        if path.suffix.lower() == ".parquet":
            file = pyarrow.parquet.ParquetFile(path)
            schema = file.schema_arrow
            batches = file.iter_batches(batch_size=256)
        else:
            batches = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))
            schema = batches.schema
        class_names = _get_class_names(schema)
        yield 0, schema.names
        records = (record for batch in batches for record in batch.to_pylist())
        for row_number, record in enumerate(records, 1):
            class_cells = {
                key: names.get(record[key], record[key]) for key, names in class_names.items()
            }
            yield row_number, list((record | class_cells).values())
    except (pyarrow.ArrowException, OSError) as error:
        format_name = path.suffix[1:].capitalize()
        raise InputError(
            f"{path} is not a valid {format_name} file ({error}). Save it again."
        ) from None


def _get_class_names(schema: Any) -> dict[str, dict[int, str | None]]:
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    from datasets import ClassLabel, Features  # Imported lazily: it takes 1-2 seconds.

    return {
        column: {-1: None, **dict(enumerate(feature.names))}
        for column, feature in Features.from_arrow_schema(schema).items()
        if isinstance(feature, ClassLabel)
    }


def read_workbook(path: Path, is_header: HeaderPredicate) -> NumberedRows:
    import openpyxl

    try:
        with path.open("rb") as file:
            check_size(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
            workbooks = [
                openpyxl.load_workbook(file, True, data_only=data_only)
                for data_only in (True, False)
            ]
            yield from _read_post_sheet(path, *workbooks, is_header=is_header)
    except InputError:
        raise
    except Exception as error:  # A corrupt archive raises many exception types.
        raise InputError(f"{path} is not a valid xlsx file ({error}). Save it again.") from None


def _read_post_sheet(
    path: Path, *workbooks: Any, is_header: HeaderPredicate
) -> Iterator[tuple[int, Any]]:
    for sheet in (sheet for workbook in workbooks for sheet in workbook.worksheets):
        sheet.reset_dimensions()  # Some programs store incorrect dimensions, which truncate rows.
    first_rows = {
        sheet.title: list(map(_strip_empty_cells, islice(sheet.values, TITLE_ROWS)))
        for sheet in workbooks[0]
    }
    titles = [title for title, rows in first_rows.items() if any(map(is_header, rows))]
    if len(titles) > 1:
        raise InputError(f"{path} has posts on several sheets ({', '.join(titles)}). Use one.")
    title = next(iter(titles or first_rows))
    # Formatting alone can make each row 16,384 cells wide.
    column_count = max(map(len, first_rows[title]), default=0) or 1
    row_pairs = zip(
        *(workbook[title].iter_rows(max_col=column_count) for workbook in workbooks), strict=True
    )
    for row_number, rows in enumerate(row_pairs, 1):
        yield row_number, list(map(_get_cell_value, *rows))


def _strip_empty_cells(row: Sequence[Any]) -> Sequence[Any]:
    return row[: max((index + 1 for index, cell in enumerate(row) if cell is not None), default=0)]


def _get_cell_value(cell: Any, formula_cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None and formula_cell.data_type == "f" and cell.data_type != "str":
        # Scripts store a caption such as "=) great" as a formula, though it cannot be one.
        if re.match(r"=\s*([)=>\]/:]|$)", str(formula_cell.value)):
            return formula_cell.value
        return InvalidCell(
            f"cell {formula_cell.coordinate} is a formula with no stored value; save the file from "
            "a spreadsheet program, or format the cell as text"
        )
    if isinstance(value, int) and value >= 10**15 and not str(value)[15:].strip("0"):
        return float(value)  # A spreadsheet stores 15 significant digits and zeroes the rest.
    return unescape(value) if isinstance(value, str) else value
