"""Write tables that a spreadsheet can open without evaluating any cell as a formula."""

import re
from pathlib import Path

import pandas as pd

from s3msd.utils.io import write_atomically

FORMULA_PATTERN = re.compile(r"'* *[=+\-@\t\r\n]")
"""Text to escape with a leading `'`. Escaped text matches too, so that escaping is reversible."""


def write_csv(path: Path, table: pd.DataFrame, delimiter: str = ",") -> None:
    """Write `table` atomically, and escape text that a spreadsheet would evaluate as a formula."""

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str) and FORMULA_PATTERN.match(cell)
        return f"'{cell}" if is_formula and not re.fullmatch(r"-\d+\.\d+", str(cell)) else cell

    text_columns = {
        name: table[name].map(escape_formula) for name in table.select_dtypes([object, str])
    }
    # The `csv` module quotes only the line-ending characters that are in `lineterminator`.
    has_carriage_return = any(
        "\r" in str(cell) for cells in text_columns.values() for cell in cells
    )
    with write_atomically(path) as temporary_path:
        table.assign(**text_columns).to_csv(
            temporary_path,
            sep=delimiter,
            index=False,
            float_format="%.6g",
            lineterminator="\r\n" if has_carriage_return else "\n",
        )


def format_markdown(table: pd.DataFrame) -> str:
    return str(table.astype(str).fillna("").to_markdown(index=False, disable_numparse=True))


def unescape_formula(cell: str) -> str:
    """Reverse the escaping of `write_csv`."""
    return cell.removeprefix("'") if FORMULA_PATTERN.match(cell) else cell


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` in the format of the path's suffix. The default is CSV."""
    suffix = path.suffix.lower()
    if suffix not in (".xlsx", ".parquet", ".json", ".jsonl", ".ndjson"):
        return write_csv(path, table, "\t" if suffix == ".tsv" else ",")
    with write_atomically(path) as temporary_path:
        if suffix == ".xlsx":
            _write_workbook(temporary_path, table)
        elif suffix == ".parquet":
            table.to_parquet(temporary_path, index=False)
        else:
            table.to_json(temporary_path, orient="records", lines=suffix != ".json")


def _write_workbook(path: Path, table: pd.DataFrame) -> None:
    def escape_control_characters(cell: object) -> object:
        """Apply the `_xHHHH_` escapes of xlsx, because XML forbids control characters."""
        pattern = r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)"
        if isinstance(cell, str):
            return re.sub(pattern, lambda match: f"_x{ord(match[0]):04X}_", cell)
        return cell

    with path.open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as writer:
        table.map(escape_control_characters).to_excel(writer, index=False)
        for cell in (cell for row in writer.book.active for cell in row):
            cell.data_type = "s" if isinstance(cell.value, str) else cell.data_type
