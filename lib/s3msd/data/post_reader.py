"""Convert one table row to a post: assign its id, parse its cells, and locate its image."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from s3msd.data import cells
from s3msd.data.source_rows import read_rows
from s3msd.data.sources import DatasetSource
from s3msd.data.table_reader import Row
from s3msd.records import DetectedObject, Post
from s3msd.utils.errors import AmbiguousInputError, ImageNotFoundError, InputError
from s3msd.utils.hashing import hash_file
from s3msd.utils.images import apply_exif_to_box, validate_image

LABEL_HINT = (
    "use 1 or 0, map the value in data.labels, or name another column in data.columns.label "
    "(--label yes=VALUE or --column label=NAME for `s3msd`)"
)
EXTERNAL_PATH_PATTERN = re.compile(r"(~|\.\.[/\\]\.\.|[A-Za-z]:|file:)?[/\\].*\.\w+$")
"""A file path that reveals the directory structure of the user's machine."""


def get_image_cell(row: Row) -> bytes | str:
    return cells.parse_image_reference(row.cells.get("picture" if "picture" in row.cells else "id"))


def infer_image_split(row: Row) -> str | None:
    """Return the split named by the row or its file name, or None if they disagree."""
    splits = {
        cells.infer_split(row.table.path.stem),
        cells.normalize_split(row.cells.get("split")),
    } - {None}
    return splits.pop() if len(splits) == 1 else None


class PostReader:
    def __init__(
        self,
        source: DatasetSource,
        columns: Mapping[str, str],
        encoding: str | None,
        cache_directory: Path,
    ) -> None:
        self.source = source
        self.rows = read_rows(source, columns, encoding)
        self.cache_directory = cache_directory
        self.id_counts: Counter[str] = Counter()
        self.first_row_numbers: dict[tuple[object, str], int] = {}
        self.image_hashes: dict[str, str] = {}
        self.orientations: dict[str, int] = {}

    def parse_rows[T](
        self, parse_row: Callable[[Row, str], T]
    ) -> Iterator[tuple[Row, str, T | InputError]]:
        """Yield each row, its id, and the result of `parse_row` or the error that it raised."""
        for row in self.rows:
            post_id = self._assign_id(row)
            result: T | InputError
            try:
                result = parse_row(row, post_id)
            except AmbiguousInputError as error:
                raise InputError(f"{row.location}: {error}") from None
            except InputError as error:
                result = error
            yield row, post_id, result

    def _assign_id(self, row: Row) -> str:
        """Return the row's id, or else its image path, with a `#N` suffix from the second use."""
        if explicit_id := cells.parse_text(row.cells.get("id")).strip():
            return self._redact_path(explicit_id)
        image_cell = row.cells.get("picture")
        post_id = image_cell.strip().replace("\\", "/") if isinstance(image_cell, str) else ""
        post_id = self._redact_path(post_id)
        table_path = row.table.path  # `save_to_disk` uses the same file names in every split.
        prefix = table_path.parent.name if table_path.suffix == ".arrow" else table_path.stem
        post_id = post_id or f"{prefix}-{row.number}"
        if row.error_message:
            return post_id
        self.id_counts[post_id] += 1
        return post_id if self.id_counts[post_id] == 1 else f"{post_id}#{self.id_counts[post_id]}"

    def _redact_path(self, name: str) -> str:
        """Shorten an external path to a relative path or file name, because ids are published."""
        if not EXTERNAL_PATH_PATTERN.match(name):
            return name
        path = Path(os.path.expanduser(name.replace("\\", "/")))
        root = self.source.image_directory or self.source.root
        for directory in (root.absolute(), root.resolve()):
            if path.is_relative_to(directory):
                return path.relative_to(directory).as_posix()
        return path.name

    def parse_post(self, row: Row, raw_id: str, label_mapping: Mapping[str, int]) -> Post:
        if row.error_message:
            raise InputError(row.error_message)
        post_id = cells.parse_id(raw_id)
        label = cells.parse_label(row.cells.get("label"), label_mapping, LABEL_HINT)
        split = cells.parse_split(row.cells.get("split"))
        # The same id in the files of two splits is an overlap, which `find_leaked_posts` handles.
        key = (self.source.tables[row.table.path], post_id)
        if key in self.first_row_numbers:
            raise InputError(
                f"duplicate id {post_id}, first in row {self.first_row_numbers[key]}; change one"
            )

        objects = cells.parse_boxes(row.cells.get("boxes"))
        post = self.parse_image_and_text(row, post_id)
        self.first_row_numbers[key] = row.number
        orientation = self.orientations[post.picture]
        choices = cells.parse_text(row.cells.get("choices")).split("|")
        return replace(
            post,
            split=split,
            label=label,
            objects=tuple(
                DetectedObject(name, apply_exif_to_box(box, orientation)) for name, box in objects
            ),
            explanation=cells.parse_text(row.cells.get("explanation")),
            choices=tuple(choice.strip() for choice in choices if choice.strip()),
        )

    def parse_image_and_text(self, row: Row, post_id: str) -> Post:
        """Return a post with only the row's caption and image."""
        if row.error_message and not row.is_predictable:
            raise InputError(row.error_message)
        text = cells.parse_caption(row.cells["text"])
        image_path = str(self._materialize_image(row))
        if image_path not in self.image_hashes:
            self.orientations[image_path] = validate_image(Path(image_path))
            self.image_hashes[image_path] = hash_file(Path(image_path))
        return Post(post_id, None, text, None, image_path, self.image_hashes[image_path])

    def _materialize_image(self, row: Row) -> Path:
        cell = get_image_cell(row)
        if self.source.name == "scenes" and "picture" not in row.cells:
            from s3msd.data.scenes import render_scene

            cell = render_scene(cells.parse_text(row.cells.get("boxes")).strip() or "[]")
        if isinstance(cell, bytes):
            suffix = ".png" if cell.startswith(b"\x89PNG") else ".jpg"
            path = self.cache_directory / f"{hashlib.sha256(cell).hexdigest()[:32]}{suffix}"
            self.cache_directory.mkdir(parents=True, exist_ok=True)
            path.write_bytes(cell)
            return path
        try:
            return self.source.image_resolver.resolve_image(cell, infer_image_split(row))
        except ImageNotFoundError as error:
            if row.cells.get("has_image_url"):
                raise InputError(
                    "the image is a URL; download it, and put its file path in a column named image"
                ) from None
            if "picture" in row.cells:
                raise
            raise ImageNotFoundError(
                f"there is no image column, so the id was used: {error}"
            ) from None
