"""Parse CSV and TSV files into rows of cells. An unbalanced quote never merges rows."""

import csv
import re
from itertools import islice, pairwise
from pathlib import Path

from s3msd.data.cells import LABELS, normalize_label
from s3msd.data.formats import (
    MAX_BYTES,
    TITLE_ROWS,
    HeaderPredicate,
    LineReader,
    NumberedRows,
    enumerate_lines,
)
from s3msd.data.image_resolver import IMAGE_SUFFIXES
from s3msd.utils.errors import InputError

csv.field_size_limit(MAX_BYTES)


def read_delimited(path: Path, read_lines: LineReader, is_header: HeaderPredicate) -> NumberedRows:
    """Return the rows, split by the delimiter that makes one of the first lines a header."""
    first_lines = [line for _, line in islice(enumerate_lines(read_lines), 4 * TITLE_ROWS)] or [""]

    def score_delimiter(delimiter: str) -> tuple[bool, int]:
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in first_lines]
        return any(map(is_header, rows)), len(rows[0])

    delimiter = max(",\t;|", key=score_delimiter)
    # With a header such as `image, text, label`, leading spaces are not part of the cells.
    headers = (line.split(delimiter) for line in first_lines if is_header(line.split(delimiter)))
    skip_spaces = all(cell.startswith(" ") for cell in next(headers, ["", ""])[1:])
    return split_rows(path, read_lines, delimiter, skip_spaces)


def split_rows(
    path: Path, read_lines: LineReader, delimiter: str, skip_spaces: bool = False
) -> NumberedRows:
    # TSV files are often written without quoting. Each line is then a complete row.
    if (
        delimiter == "\t"
        and len({line.count("\t") for _, line in enumerate_lines(read_lines)}) == 1
    ):
        for line_number, line in enumerate_lines(read_lines):
            yield line_number, [_unquote_cell(cell) for cell in line.split("\t")]
        return

    reader = csv.reader(
        read_lines(), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True
    )
    line_number = 1
    # Lines that end in CR alone. Python's `csv` on Windows writes CR CR LF, which is one line end.
    line_pairs = enumerate(pairwise(read_lines()), 1)
    cr_lines = {
        cr_line
        for cr_line, (line, next_line) in line_pairs
        if line.endswith("\r") and next_line != "\r\n"
    }
    try:
        for cells in reader:
            if line_number == 1 and reader.line_num in cr_lines:
                cr_lines.clear()  # CR is this file's line ending.
            if reader.line_num in cr_lines:
                raise InputError(
                    f"{path}, line {reader.line_num}: a carriage return outside quotes splits the "
                    "row. Remove it, or enclose the entire cell in quotes."
                )
            if reader.line_num > line_number and _has_merged_rows(delimiter.join(cells), delimiter):
                raise csv.Error
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}, line {line_number}: a quote is not closed in its cell, or has text after it. "
            'Enclose the entire cell in quotes, and double the quotes inside it ("").'
        ) from None


def _unquote_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch('"([^"]|"")*"', cell) else cell


def _has_merged_rows(record: str, delimiter: str) -> bool:
    """Return whether two unbalanced quotes merged several rows into `record`.

    The lines of a caption may have equal delimiter counts by chance, but they do not all have an
    image name or a label at the same column index.
    """
    rows = [line.split(delimiter) for line in re.split("[\r\n]+", record) if line]
    if len(rows) < 2 or len(rows[0]) < 2 or len({len(cells) for cells in rows}) > 1:
        return False
    for column in zip(*rows, strict=True):
        is_image_column = all(cell.strip().lower().endswith(IMAGE_SUFFIXES) for cell in column)
        keys = [normalize_label(cell) for cell in column]
        if is_image_column or all(re.fullmatch(r"-?\d+", key) or key in LABELS for key in keys):
            return True
    return delimiter == "\t"
