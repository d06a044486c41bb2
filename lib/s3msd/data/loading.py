"""Load a dataset's posts, and report what was read and which rows were skipped."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from s3msd.config.pipeline import DataConfig
from s3msd.data import cells
from s3msd.data.post_reader import PostReader, get_image_cell, infer_image_split
from s3msd.data.source_rows import validate_no_id_lists
from s3msd.data.sources import DatasetSource, resolve_dataset
from s3msd.data.table_reader import Row, Table
from s3msd.records import Post
from s3msd.utils.errors import ImageNotFoundError, InputError


class SkippedRow(NamedTuple):
    id: str
    reason: str


@dataclass
class LoadedDataset:
    source: DatasetSource
    posts: list[Post] = field(default_factory=list)
    skipped: list[SkippedRow] = field(default_factory=list)
    tables: dict[Path, Table] = field(default_factory=dict)
    labels: Counter[tuple[str, int | None]] = field(default_factory=Counter)
    """The count of each (label cell, parsed label) pair. An unknown label is parsed as None."""
    locations: dict[tuple[str | None, str], str] = field(default_factory=dict)
    """The file and row of each unlabeled post, by (split, id)."""


def load_dataset(
    source: str | DatasetSource,
    cache_directory: Path,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    labels: Mapping[str, Iterable[object]] | None = None,
    image_directory: str | None = None,
) -> LoadedDataset:
    """Load a dataset. Rendered and embedded images are written to `cache_directory`."""
    dataset_source = resolve_dataset(source, image_directory) if isinstance(source, str) else source
    dataset = LoadedDataset(dataset_source)
    label_mapping = cells.build_label_mapping(labels or {})
    reader = PostReader(dataset_source, columns or {}, encoding, cache_directory)
    missing_images = []
    for row, post_id, result in reader.parse_rows(
        partial(reader.parse_post, label_mapping=label_mapping)
    ):
        row.check_conflicting_columns(label_mapping)
        dataset.tables[row.table.path] = row.table
        label_text = cells.parse_text(row.cells.get("label")).strip()
        if label_text and not row.error_message:
            label = label_mapping.get(cells.normalize_label(label_text))
            dataset.labels[label_text[:40], label] += 1
        if isinstance(result, InputError):
            dataset.skipped.append(SkippedRow(post_id, f"{row.location}: {result}"))
            if isinstance(result, ImageNotFoundError):
                missing_images.append(dataset.skipped[-1].reason)
            continue
        dataset.posts.append(result)
        if result.label is None:
            dataset.locations[result.split, result.id] = row.location
    if len(missing_images) > 1 and not dataset.posts:
        raise InputError(
            f"None of the {len(missing_images)} images was found. The first is in "
            f"{missing_images[0]}."
        )
    if dataset_source.is_main and not any(post.split for post in dataset.posts):
        names = (name for post in dataset.posts for name in (post.id, post.picture))
        validate_no_id_lists(dataset_source, {Path(name).stem for name in names})
    return dataset


def load_prediction_rows(
    source: str,
    cache_directory: Path,
    columns: Mapping[str, str],
    encoding: str | None,
    labels: Mapping[str, Iterable[object]],
    image_directory: str | None = None,
    check_caption: Callable[[str], None] = lambda _: None,
) -> Iterator[tuple[str, int | None, str | None, Post | str]]:
    """Yield each row's id, label, split, and its post or error message, in order.

    Only the image and caption must be valid, so a row with an invalid id, label, split or box is
    still predicted.
    """
    label_mapping = cells.build_label_mapping(labels)
    reader = PostReader(
        resolve_dataset(source, image_directory), columns, encoding, cache_directory
    )
    row_indices = count()

    def parse_checked_post(row: Row, _: str) -> Post:
        post = reader.parse_image_and_text(row, str(next(row_indices)))
        check_caption(post.text)
        return post

    for row, post_id, post in reader.parse_rows(parse_checked_post):
        row.check_conflicting_columns(label_mapping)
        label = label_mapping.get(cells.normalize_label(row.cells.get("label")))
        split = cells.normalize_split(row.cells.get("split"))
        yield post_id, label, split, post if isinstance(post, Post) else f"{row.location}: {post}"


def load_avoided_posts(source: str, cache_directory: Path, data: DataConfig) -> list[Post]:
    """Return all posts outside the training split, including those without a label or image."""
    reader = PostReader(*get_loading_options(source, data), cache_directory)
    posts = []
    for row, post_id, post in reader.parse_rows(reader.parse_image_and_text):
        if isinstance(post, InputError):
            post = Post(post_id, None, cells.parse_text(row.cells.get("text")), None, "")
        posts.append(replace(post, split=cells.normalize_split(row.cells.get("split"))))
    # If any row has a split, a blank split means `train`.
    training_splits = ("train", None) if any(post.split for post in posts) else ()
    posts = [post for post in posts if post.split not in training_splits]
    if not posts:
        raise InputError(f"data.avoid: {source} has only training posts. Name its held-out table.")
    return posts


def get_loading_options(
    source: str, data: DataConfig
) -> tuple[DatasetSource, dict[str, str], str | None]:
    """Return the resolved source, column mapping and encoding for one of a run's datasets."""
    dataset_source = resolve_dataset(source)
    if data.pictures and dataset_source.root == resolve_dataset(data.path).root:
        dataset_source = resolve_dataset(source, data.pictures)
    is_main_or_shift = source in (data.path, data.shift)
    columns = {
        str(role): name for role, name in data.columns.items() if is_main_or_shift or role == "text"
    }
    return replace(dataset_source, is_main=source == data.path), columns, data.encoding


def load_run_dataset(source: str, cache_directory: Path, data: DataConfig) -> LoadedDataset:
    dataset_source, columns, encoding = get_loading_options(source, data)
    labels = {str(word): values for word, values in data.labels.items()}
    is_main_or_shift = source in (data.path, data.shift)
    return load_dataset(
        dataset_source, cache_directory, columns, encoding, labels if is_main_or_shift else None
    )


def list_dataset_files(source: str, data: DataConfig) -> tuple[list[Path], list[Path]]:
    """Return the paths of a dataset's tables and of their images, without opening any image."""
    reader = PostReader(*get_loading_options(source, data), Path())

    def resolve_image_path(row: Row, _: str) -> Path | None:
        cell = get_image_cell(row)
        return (
            reader.source.image_resolver.resolve_image(cell, infer_image_split(row))
            if isinstance(cell, str)
            else None
        )

    image_paths = [
        path for _, _, path in reader.parse_rows(resolve_image_path) if isinstance(path, Path)
    ]
    return list(reader.source.tables), image_paths


LABEL_NAMES = {1: "yes", 0: "no", None: "unknown"}
MAX_LISTED_VALUES = 20


def format_dataset_summary(dataset: LoadedDataset) -> list[str]:
    lines = [f"{dataset.source.root} ({dataset.source.name} layout)"]
    for path in dataset.source.tables:
        if table := dataset.tables.get(path):
            columns = ", ".join(f"{role} from {name!r}" for role, name in table.columns.items())
            lines.append(f"  {path} ({table.encoding or path.suffix[1:]}): {columns}")
        else:
            lines.append(f"  {path}")
    first_posts = {
        post.split: post for post in reversed(dataset.posts) if Path(post.picture).exists()
    }
    lines += [
        f"  post {post.id} has the image {post.picture}" for post in reversed(first_posts.values())
    ]
    if label_counts := dataset.labels.most_common(MAX_LISTED_VALUES):
        descriptions = (
            f"{value!r} is {LABEL_NAMES[label]} ({row_count})"
            for (value, label), row_count in label_counts
        )
        lines.append(f"  labels: {', '.join(descriptions)}")
    counts = Counter((post.split, post.label) for post in dataset.posts)
    for split in dict.fromkeys(split for split, _ in counts):
        positive_count, negative_count, unlabeled_count = (
            counts[split, label] for label in (1, 0, None)
        )
        lines.append(
            f"  {split or 'no split'}: {positive_count} yes, {negative_count} no, "
            f"{unlabeled_count} unlabeled"
        )
    return lines


def collect_warnings(dataset: LoadedDataset) -> list[str]:
    warnings = []
    if unknown := [repr(value) for value, label in dataset.labels if label is None]:
        warnings.append(
            f"These labels are neither yes nor no: {', '.join(unknown[:MAX_LISTED_VALUES])}. List "
            "each under `yes` or `no` in data.labels (--label yes=VALUE for `s3msd`). If another "
            "column contains the labels, name it in data.columns.label (--column label=NAME)."
        )
    if dataset.posts and not any(post.text.strip() for post in dataset.posts):
        warnings.append(
            "Every caption is empty. If another column contains them, name it in data.columns.text "
            "(--column text=NAME for `s3msd`)."
        )
    return warnings
