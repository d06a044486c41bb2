"""Read a table in any supported format as rows whose cells are keyed by role."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from s3msd.data import formats
from s3msd.data.cells import SPLITS, normalize_label, normalize_split, parse_text
from s3msd.data.columns import (
    find_columns,
    find_conflicting_columns,
    is_header,
    match_columns,
    normalize_name,
)
from s3msd.data.delimited import read_delimited, split_rows
from s3msd.data.formats import HeaderPredicate, InvalidCell, NumberedRows
from s3msd.data.image_resolver import IMAGE_SUFFIXES, ImageResolver
from s3msd.data.text_encoding import detect_encoding, read_lines
from s3msd.utils.errors import AmbiguousInputError, InputError, UnknownEncodingError
from s3msd.utils.io import validate_not_lfs_pointer

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
ARROW_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *JSON_SUFFIXES, *ARROW_SUFFIXES, ".xlsx")
CHAT_KEYS = {"from", "role", "assistant"}
"""Keys that identify a record as a conversation turn."""
SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Table:
    """The encoding, header and column roles detected for a file."""

    path: Path
    encoding: str | None
    header: list[str]
    columns: dict[str, str]
    """The name of each role's column."""
    conflicting_columns: list[tuple[str, int]]
    """The (role, index) of each unused column whose name is also an alias of that role."""


@dataclass(frozen=True)
class Row:
    table: Table = field(repr=False)
    number: int
    cells: dict[str, Any]
    """Keyed by role, such as `text` or `label`."""
    error_message: str = ""
    is_predictable: bool = False
    """Whether the caption and image are valid despite `error_message`."""
    raw_cells: Sequence[Any] = field(default=(), repr=False)

    @property
    def location(self) -> str:
        return f"{self.table.path}, row {self.number}"

    def check_conflicting_columns(self, label_mapping: Mapping[str, int]) -> None:
        """Raise if two columns that match the same role have different values in this row."""

        def parse_cell(role: str, cell: object) -> object:
            if role == "text":
                return parse_text(cell).strip()
            if role == "split":
                return SPLITS.get(str(normalize_split(cell)))
            return label_mapping.get(normalize_label(cell))

        for role, index in self.table.conflicting_columns if not self.error_message else []:
            other_value = parse_cell(
                role, self.raw_cells[index] if index < len(self.raw_cells) else None
            )
            if other_value not in (None, "", parse_cell(role, self.cells.get(role))):
                names = self.table.columns[role], self.table.header[index]
                hint = f"Select one in data.columns.{role} (--column {role}=NAME for `s3msd`)."
                raise AmbiguousInputError(
                    f"{self.location}: the {role} column could be {names[0]!r} or {names[1]!r}, "
                    f"which disagree. {hint if 'text' in self.table.columns else 'Remove one.'}"
                )


def read_table(
    path: Path,
    column_mapping: Mapping[str, str],
    encoding: str | None = None,
    required_column: str = "text",
    header: Sequence[str] | None = None,
    image_resolver: ImageResolver | None = None,
) -> Iterator[Row]:
    """Yield the non-empty rows. `header` names the columns of a headerless TSV file.

    With `image_resolver`, the image column is the one whose cells resolve to files.
    """
    header_predicate = partial(
        is_header, column_mapping=column_mapping, required_column=required_column
    )
    try:
        rows, encoding = _read_cells(path, encoding, header_predicate, header)
    except UnknownEncodingError as error:
        hint = (
            " Or name its encoding in data.encoding (--encoding for `s3msd`): Windows uses cp1252 "
            "in western Europe and the Americas, and gb18030 in China."
        )
        raise InputError(
            str(error) if required_column == "prediction" else f"{error}{hint}"
        ) from None
    nonempty_rows = (
        (row_number, cells) for row_number, cells in rows if any(map(_is_filled, cells))
    )
    first_rows = list(islice(nonempty_rows, SAMPLE_ROWS))
    if not first_rows:
        raise InputError(f"{path} is empty. It needs a header and one row per post.")
    # Without a complete header, the closest match gives the most useful error message.
    header_index = max(
        range(min(len(first_rows), formats.TITLE_ROWS)),
        key=lambda index: (
            len(match_columns(first_rows[index][1], column_mapping)),
            header_predicate(first_rows[index][1]),
            -index,
        ),
    )
    names = [str(name or "") for name in first_rows[header_index][1]]
    first_rows = first_rows[header_index + 1 :]
    if image_resolver and "picture" not in column_mapping:
        column_mapping = {
            **column_mapping,
            **_detect_image_column(path, names, first_rows, column_mapping, image_resolver),
        }
    matched_columns = match_columns(names, column_mapping)
    if (
        required_column == "text"
        and first_rows
        and not ("text" in matched_columns and {"picture", "id"} & matched_columns.keys())
    ):
        _validate_flat_posts(path, dict(zip(names, first_rows[0][1], strict=False)), column_mapping)
    column_indices = find_columns(path, names, column_mapping, required_column)
    column_names = {role: names[index] for role, index in column_indices.items()}
    table = Table(
        path,
        encoding,
        names,
        column_names,
        find_conflicting_columns(names, column_indices, column_mapping),
    )
    for row_number, cells in chain(first_rows, nonempty_rows):
        yield _build_row(table, column_indices, row_number, cells)


def _detect_image_column(
    path: Path,
    names: list[str],
    rows: NumberedRows,
    column_mapping: Mapping[str, str],
    image_resolver: ImageResolver,
) -> dict[str, str]:
    """Return the column mapping for the image column, or `{}` if it is already the default."""
    column_indices = match_columns(names, column_mapping)
    used_indices = [
        index for role, index in column_indices.items() if role not in ("id", "picture")
    ]
    columns = {
        name: [cells[index] if index < len(cells) else None for _, cells in rows]
        for index, name in enumerate(names)
        if index not in used_indices
        and normalize_name(name) not in ("", "unnamed0")  # A saved pandas index.
    }
    image_column = image_resolver.detect_column(path, columns)
    default_index = column_indices.get("picture", column_indices.get("id"))
    if image_column is None or names.index(image_column) == default_index:
        return {}
    return {"picture": image_column} | (
        {"id": names[column_indices["id"]]} if "id" in column_indices else {}
    )


def _build_row(
    table: Table, column_indices: Mapping[str, int], row_number: int, cells: Sequence[Any]
) -> Row:
    by_role = {
        role: cells[index] if index < len(cells) else None for role, index in column_indices.items()
    }
    if "picture" not in column_indices:
        by_role["has_image_url"] = any(map(_is_image_url, table.header, cells))
    valid_cells = {
        role: cell for role, cell in by_role.items() if not isinstance(cell, InvalidCell)
    }
    if table.encoding and any(map(_is_filled, cells[len(table.header) :])):
        error_message = (
            "the row has more cells than the header; name every column and quote the caption"
        )
        return Row(table, row_number, valid_cells, error_message)
    if len(cells) == 1 and isinstance(cells[0], InvalidCell):
        return Row(table, row_number, valid_cells, str(cells[0]))
    invalid_roles = [role for role in by_role if role not in valid_cells and role != "probability"]
    invalid_inputs = [
        role
        for role in invalid_roles
        if role in ("text", "picture" if "picture" in column_indices else "id")
    ]
    error_message = str(by_role[(invalid_inputs or invalid_roles)[0]]) if invalid_roles else ""
    return Row(
        table,
        row_number,
        valid_cells,
        error_message,
        bool(invalid_roles) and not invalid_inputs,
        cells,
    )


def _read_cells(
    path: Path,
    encoding: str | None,
    header_predicate: HeaderPredicate,
    header: Sequence[str] | None,
) -> tuple[NumberedRows, str | None]:
    """Return the file's rows and, for a text file, its encoding."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".zip", ".gz", ".pkl", *IMAGE_SUFFIXES):
        raise InputError(
            f"{path} is not in a supported table format. Save it as {', '.join(TABLE_SUFFIXES)}."
        )
    validate_not_lfs_pointer(path)
    if suffix in ARROW_SUFFIXES:
        return formats.read_arrow(path), None
    formats.check_size(path, path.stat().st_size)
    if suffix == ".xlsx":
        return formats.read_workbook(path, header_predicate), None
    encoding = detect_encoding(path, encoding)
    line_reader = partial(read_lines, path, encoding)
    if header:
        return chain([(0, header)], split_rows(path, line_reader, "\t")), encoding
    if suffix == ".json":  # A JSON document may be one long line.
        return formats.read_json_rows(path, partial(line_reader, limit=formats.MAX_BYTES)), encoding
    if suffix in JSON_SUFFIXES:
        return formats.read_json_rows(path, line_reader), encoding
    if suffix == ".txt" and any(
        re.match(r"\[['\"]\w+['\"],", line) for line in islice(line_reader(), 50)
    ):
        return formats.read_python_lists(line_reader), encoding
    if suffix == ".txt" and re.match(r"\s*(\[\s*)?\{", "".join(islice(line_reader(), 5))):
        return formats.read_json_rows(path, line_reader), encoding
    return read_delimited(path, line_reader, header_predicate), encoding


def _validate_flat_posts(
    path: Path, first_row: dict[str, Any], column_mapping: Mapping[str, str]
) -> None:
    """Reject nested or URL-only tables, for which the hint to name a column would mislead."""
    hint = "Use a table with one row per post, and the columns image, text and label."
    column_indices = match_columns(list(first_row), column_mapping)
    for name, cell in first_row.items():
        item = cell[0] if isinstance(cell, list) and cell else cell
        keys = set(item) if isinstance(item, dict) else set()
        if keys & CHAT_KEYS or normalize_name(name) in (
            "conversations",
            "conversation",
            "messages",
        ):
            raise InputError(f"{path} contains conversations, not posts. {hint}")
        if "bytes" not in keys and {"text", "id"} & match_columns(list(keys), {}).keys():
            raise InputError(f"{path} contains nested records, such as {name!r}. {hint}")
        if (
            _is_url(cell)
            and "text" in column_indices
            and not {"picture", "id"} & column_indices.keys()
        ):
            raise InputError(
                f"{path} has URLs in {name!r}, and no image column. Download the images, and put "
                "their file paths in a column named image."
            )


def _is_url(cell: object) -> bool:
    return isinstance(cell, str) and bool(re.fullmatch(r"\s*https?://\S+\s*", cell))


def _is_image_url(name: str, cell: object) -> bool:
    """Return whether `cell` is the URL of an image, as opposed to that of the post."""
    name_match = re.search("image|img|photo|pic|media|thumb", name, re.IGNORECASE)
    return _is_url(cell) and bool(
        name_match or any(suffix in str(cell).lower() for suffix in IMAGE_SUFFIXES)
    )


def _is_filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
