"""Detect a table's image column, and resolve each of its cells to a file.

The path of an existing file is used unchanged. Any other name is matched case-insensitively under
the dataset's directory. Of several matches, the one in the directory of the row's split is used.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath

from s3msd.data.cells import infer_split, parse_image_reference
from s3msd.data.columns import get_alias_rank
from s3msd.utils.errors import AmbiguousInputError, ImageNotFoundError, InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
IMAGE_DIRECTORY_OPTION = "data.pictures (--pictures for `s3msd`)"


class ImageResolver:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def resolve_image(self, name: str, split: str | None = None) -> Path:
        if not name:
            raise InputError("the image cell is empty; add the image path")
        if "://" in name:
            raise InputError("the image is a URL; download it and use its file path")
        if "\0" in name or len(name) > 1000:
            raise InputError("the image cell is not a file path; correct it")
        matches = self.find_matches(name)
        split_matches = (
            [path for path in matches if self._infer_path_split(path) == split] if split else []
        )
        if len(matches) > 1 and len(split_matches) != 1:
            raise AmbiguousInputError(
                f"image {name!r} could be {' or '.join(map(str, matches[:5]))}. Use its full path, "
                f"or name the correct directory in {IMAGE_DIRECTORY_OPTION}."
            )
        if split_matches or (matches and not self._is_from_other_split(matches[0], name, split)):
            return (split_matches or matches)[0]
        parts = re.split("[,;| ]", name.lower())
        if sum(part.strip().endswith(IMAGE_SUFFIXES) for part in parts) > 1:
            raise InputError("the row has several images, and a post takes one; keep one")
        raise ImageNotFoundError(
            f"image {name} is missing under {self.directory.absolute()}; restore it, correct its "
            f"path, or name its directory in {IMAGE_DIRECTORY_OPTION}"
        )

    def find_matches(self, name: str) -> list[Path]:
        """Return the files that match `name`, which may omit its suffix and leading directories."""
        cell_path = PureWindowsPath(os.path.expanduser(name))
        path = self.directory / cell_path.as_posix()
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            return [path]
        parts = [_normalize_file_name(part) for part in reversed(cell_path.parts)]
        matches = (
            [self.directory / file for file in self._file_index.get(parts[0], [])] if parts else []
        )
        for depth, part in enumerate(parts[1:], start=2):
            narrowed = [
                match
                for match in matches
                if _normalize_file_name("".join(match.absolute().parts[-depth:][:1])) == part
            ]
            if (
                cell_path.anchor
                and not narrowed
                and (depth > 2 or f"{part}/" not in self._file_index)
            ):
                break  # Of another machine's absolute path, only the last directories match.
            matches = narrowed
        return [match for match in matches if match.name == cell_path.name] or matches

    def detect_column(
        self, table_path: Path, columns: Mapping[str, Sequence[object]]
    ) -> str | None:
        """Return the column whose sampled cells name image files, preferring file names to ids."""
        cells = {
            name: list(map(_parse_reference_or_empty, column)) for name, column in columns.items()
        }
        nonempty = {name: [cell for cell in column if cell != ""] for name, column in cells.items()}
        local_columns = [
            name
            for name in cells
            if not any("://" in str(cell)[:10] for cell in nonempty[name][:1])
        ]
        get_rank = partial(get_alias_rank, "picture")
        alias_columns = sorted(filter(get_rank, cells), key=get_rank)

        def has_file_names(name: str) -> bool:
            return sum(map(_is_image_file_name, nonempty[name])) > len(nonempty[name]) / 2

        def resolve_column(name: str) -> list[tuple[object, ...]]:
            return [
                (cell,) if isinstance(cell, bytes) else (*self.find_matches(cell),)
                for cell in cells[name]
            ]

        def has_distinct_files(name: str) -> bool:
            """Reject a count or label column, which may match numbered images but repeats them."""
            return len(set(filter(None, resolve_column(name)))) > len(cells[name]) / 2

        file_columns = list(filter(has_file_names, local_columns))
        file_columns += [
            name
            for name in alias_columns
            if name in local_columns and name not in file_columns and not get_alias_rank("id", name)
        ]
        # In descending order of evidence.
        candidates = (
            [name for name in file_columns if any(resolve_column(name))]
            or [name for name in alias_columns if name in local_columns]
            or list(filter(has_distinct_files, local_columns))
            or file_columns[:1] + alias_columns
        )
        if preferred := [name for name in alias_columns if name in candidates]:
            return preferred[0]
        if any(resolve_column(name) != resolve_column(candidates[0]) for name in candidates[1:]):
            raise AmbiguousInputError(
                f"{table_path}: the image column could be {' or '.join(map(repr, candidates))}. "
                "Name the correct one in data.columns.picture (--column picture=NAME for `s3msd`)."
            )
        return next(iter(candidates), None)

    @cached_property
    def _file_index(self) -> dict[str, list[str]]:
        """Relative paths by file name, and for images also by stem. Directory keys end in `/`."""
        files = defaultdict[str, list[str]](list)
        visited = set()
        for directory, subdirectories, names in os.walk(self.directory, followlinks=True):
            real_path = Path(directory).resolve()
            if real_path in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            prefix = Path(directory).relative_to(self.directory).as_posix()
            files[f"{_normalize_file_name(Path(directory).name)}/"] = []
            for name in sorted(names):
                key = _normalize_file_name(name)
                path = f"{prefix}/{name}"
                files[key].append(path)
                if key.endswith(IMAGE_SUFFIXES):
                    files[key.rpartition(".")[0]].append(path)
        return files

    @cached_property
    def _has_repeated_names(self) -> bool:
        """Whether an image file name occurs in the directories of two splits."""
        repeated = (
            paths
            for name, paths in self._file_index.items()
            if paths[1:] and name.endswith(IMAGE_SUFFIXES)
        )
        splits = (
            {self._infer_path_split(self.directory / path) for path in paths} for paths in repeated
        )
        return any(len(path_splits - {None}) > 1 for path_splits in splits)

    def _is_from_other_split(self, path: Path, name: str, split: str | None) -> bool:
        """Return whether `path` is another split's file with the same name as a missing image."""
        path_split = self._infer_path_split(path)
        is_explicit = infer_split(str(PureWindowsPath(name).parent)) == path_split
        return bool(split and path_split and not is_explicit and self._has_repeated_names)

    def _infer_path_split(self, path: Path) -> str | None:
        return infer_split(os.path.relpath(path.parent, self.directory))


def _parse_reference_or_empty(cell: object) -> bytes | str:
    with suppress(InputError):
        return parse_image_reference(cell)
    return ""


def _is_image_file_name(cell: bytes | str) -> bool:
    return isinstance(cell, bytes) or cell.lower().endswith(IMAGE_SUFFIXES)


def _normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
