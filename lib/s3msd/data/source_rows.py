"""Read the rows of all tables of a dataset, and raise if a table would be silently ignored."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from s3msd.data.cells import SPLITS, infer_split, parse_text
from s3msd.data.columns import match_columns, normalize_name
from s3msd.data.image_resolver import ImageResolver
from s3msd.data.sources import DatasetSource, list_tables, read_first_cells
from s3msd.data.table_reader import TABLE_SUFFIXES, Row, read_table
from s3msd.utils.errors import InputError


def read_rows(
    source: DatasetSource, column_mapping: Mapping[str, str], encoding: str | None
) -> Iterator[Row]:
    _validate_no_unread_tables(source, column_mapping, encoding)
    for row in _read_all_tables(source, column_mapping, encoding):
        for role, name in (
            column_mapping.items() if source.is_main and not row.error_message else []
        ):
            matched_name = row.table.columns.get(role, "")
            is_unlabeled_test = (
                role == "label" and not matched_name and source.tables[row.table.path] == "test"
            )
            if normalize_name(matched_name) != normalize_name(name) and not is_unlabeled_test:
                raise InputError(
                    f"{row.table.path} has no {role} column named {name!r}. Correct "
                    f"data.columns.{role} (--column for `s3msd`)."
                )
        yield row


def _read_all_tables(
    source: DatasetSource, column_mapping: Mapping[str, str], encoding: str | None
) -> Iterator[Row]:
    if source.name == "MET-Meme":
        yield from _read_met_meme(list(source.tables))
        return
    for path, split in source.tables.items():
        if source.name == "MORE":
            has_header = match_columns(read_first_cells(path), {})
            header = None if has_header else ["id", "text", "explanation"]
            for row in read_table(path, {}, encoding, header=header):
                # MORE wraps most captions in single quotes that are not part of the post.
                text = re.sub(
                    r"^'(.*)'$", r"\1", parse_text(row.cells.get("text")), flags=re.DOTALL
                )
                yield replace(row, cells=row.cells | {"text": text, "label": "yes", "split": split})
        else:
            match_by_name = source.name in ("scenes", "imagefolder")
            image_resolver = None if match_by_name else source.image_resolver
            for row in read_table(path, column_mapping, encoding, image_resolver=image_resolver):
                if source.name == "imagefolder":
                    row = _resolve_imagefolder_row(row, path.parent.relative_to(source.root))
                row_split = parse_text(row.cells.get("split")).strip()
                yield replace(row, cells=row.cells | {"split": row_split or split})


def _resolve_imagefolder_row(row: Row, directory: Path) -> Row:
    """Prefix the image path with `directory`, and use its first component as the default split."""
    name = row.cells.get("picture")
    if not isinstance(name, str) or not name.strip() or "://" in name:
        return row
    path = directory / name.strip()
    split = row.cells.get("split") or (SPLITS.get(path.parts[0]) if path.parts[1:] else None)
    return replace(row, cells=row.cells | {"picture": path.as_posix(), "split": split})


def _read_met_meme(files: list[Path]) -> Iterator[Row]:
    tables: list[dict[str, Row]] = []
    for path, role in zip(files, ("text", "label", "split"), strict=False):
        tables.append({})
        for row in read_table(path, {}, "gb18030", required_column=role):
            first_row = tables[-1].setdefault(parse_text(row.cells.get("picture")).strip(), row)
            if first_row is not row:
                yield replace(row, error_message=f"duplicate of row {first_row.number}; remove one")

    # If there is a split file, the rows that it omits are not part of the dataset.
    for name, base_row in (tables[2] if files[2:] else tables[0] | tables[1]).items():
        joined_rows = [table.get(name) for table in tables]
        if None in joined_rows:
            file_name = files[joined_rows.index(None)].name
            yield replace(base_row, error_message=f"the post has no row in {file_name}; add one")
        else:
            rows = [table[name] for table in tables]
            cells = {role: cell for row in rows for role, cell in row.cells.items()}
            columns = {role: name for row in rows for role, name in row.table.columns.items()}
            row = next((row for row in rows if row.error_message), rows[0])
            yield replace(row, cells=cells, table=replace(row.table, columns=columns))


def _validate_no_unread_tables(
    source: DatasetSource, column_mapping: Mapping[str, str], encoding: str | None
) -> None:
    if not source.directory:
        return
    candidates = {*list_tables(source.directory), *_find_split_files(source.directory)}
    for path in sorted(candidates - source.tables.keys()):
        if _has_captions(path, column_mapping, encoding, source.image_resolver):
            raise InputError(
                f"{path} also contains posts, and would be ignored. Move it elsewhere, or put all "
                "tables in one directory and name them train, valid and test."
            )


def _has_captions(
    path: Path,
    column_mapping: Mapping[str, str],
    encoding: str | None,
    image_resolver: ImageResolver,
) -> bool:
    with suppress(InputError):
        return any(read_table(path, column_mapping, encoding, image_resolver=image_resolver))
    return False


def validate_no_id_lists(source: DatasetSource, ids: set[str]) -> None:
    """Reject splits defined by id lists: they are not read, so test posts would be trained on."""
    id_list_paths = []
    for path in sorted(_find_split_files(source.root) - source.tables.keys()):
        with path.open("rb") as file:
            head = file.read(4096).replace(b"\0", b"").decode(errors="ignore")
        entries = {Path(entry).stem for entry in re.findall(r"[\w./-]+", head)}
        is_id_list = len(entries & ids) > len(entries) / 2
        if is_id_list and not _has_captions(path, {}, None, source.image_resolver):
            id_list_paths.append(str(path))
    if id_list_paths:
        raise InputError(
            "The splits appear to be lists of ids, which are not read: "
            f"{', '.join(id_list_paths)}. Add a `split` column of train, valid and test to the "
            "table, or move those files elsewhere."
        )


def _find_split_files(directory: Path) -> set[Path]:
    """Return files such as `val_ids.txt` or `splits.json`, in `directory` or one level below."""
    candidates = chain(directory.glob("[!.~]*"), directory.glob("[!.]*/[!.~]*"))
    tables = (
        path for path in candidates if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
    )
    return {path for path in tables if infer_split(path.stem) or "split" in path.stem.lower()}
