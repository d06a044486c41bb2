"""Detect a dataset's layout: which files are its tables, and which split each contains."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations
from os.path import expanduser
from pathlib import Path

from s3msd.data.cells import SPLITS, infer_split
from s3msd.data.columns import match_columns, normalize_name
from s3msd.data.image_resolver import ImageResolver
from s3msd.data.table_reader import TABLE_SUFFIXES
from s3msd.utils.errors import InputError

HUB_CONFIGS = {"coderchen01/MMSD2.0": "mmsd-v2"}
"""The configuration to read, for Hub datasets that have several."""
GITHUB_REPOSITORIES = {
    "mmsd2": "JoeYing1019/MMSD2.0",
    "redeval": "TangBinghao/naacl2024",
    "sarcnet": "yuetanbupt/SarcNet",
    "more": "LCS2-IIITD/Multimodal-Sarcasm-Explanation-MuSE",
    "met_meme": "liaolianfoka/MET-Meme-A-Multi-modal-Meme-Dataset-Rich-in-Metaphors",
}
"""Each dataset's official repository, by the directory name that the profiles expect."""
SHARD_PATTERN = re.compile(
    r"\d+(-of-\d+)(?:-[0-9a-f]{8,})?$|(?<!\d)(?<![-_ .][vV])(?:0\d+|\d{1,3})$"
)
"""A shard number. It does not match a version such as `_v2`, a year, or a copy's `(2)`."""


@dataclass(frozen=True)
class DatasetSource:
    name: str
    root: Path
    """The base directory of relative image paths."""
    tables: dict[Path, str | None]
    """The split of each table, inferred from its path."""
    image_directory: Path | None = None
    """The directory to search for images instead of `root`."""
    is_main: bool = True
    """Whether `data.columns` must match. A run's other datasets may use other column names."""
    directory: Path | None = None
    """The directory that was searched for tables, or None if the user or the layout named them."""

    @cached_property
    def image_resolver(self) -> ImageResolver:
        return ImageResolver(self.image_directory or self.root)


def resolve_dataset(source: str, image_directory: str | None = None) -> DatasetSource:
    """Resolve `source`: a table, a directory, or a dataset name on the Hugging Face Hub."""
    if image_directory:
        directory = Path(expanduser(image_directory))
        if not directory.is_dir():
            raise InputError(
                f"data.pictures: {image_directory} is not a directory. Correct its path."
            )
        return replace(resolve_dataset(source), image_directory=directory)
    path = Path(expanduser(source))
    if not path.exists():
        return _resolve_hub_dataset(source)
    if path.is_file():
        return _resolve_file(path)
    return _resolve_published_layout(path) or _resolve_directory(path)


def _resolve_file(path: Path) -> DatasetSource:
    if path.name in ("E_text.csv", "label_E.csv"):
        return resolve_dataset(str(path.parent))
    in_mmsd = path.parent.name == "text" and path.suffix == ".txt"
    if in_mmsd or path.parent.name == "text_json_final":
        return DatasetSource("table", path.parent.parent, {path: infer_split(path.stem)})
    if path.stem == "metadata":
        return DatasetSource("imagefolder", path.parent, {path: None})
    if _is_more(path):
        return DatasetSource("MORE", path.parent, _map_tables_to_splits([path]))
    return DatasetSource(
        "scenes" if path.name == "scenes.csv" else "table", path.parent, {path: None}
    )


def _resolve_published_layout(path: Path) -> DatasetSource | None:
    """Detect the layouts that have a distinctive file or directory name."""
    if (path / "text_json_final").is_dir():
        return _resolve_split_tables("MMSD2.0", path, path / "text_json_final")
    if (path / "E_text.csv").exists():
        files = [path / "E_text.csv", path / "label_E.csv"]
        if not files[1].exists():
            raise InputError(f"{files[1]} is missing. MET-Meme stores its labels there.")
        files += path.glob("split.csv")
        return DatasetSource("MET-Meme", path, dict.fromkeys(files))
    if more_tables := sorted(filter(_is_more, path.iterdir())):
        return DatasetSource("MORE", path, _map_tables_to_splits(more_tables))
    if any((path / name).exists() for name in ("dataset_dict.json", "state.json")):
        return DatasetSource("save_to_disk", path, _find_arrow_tables(path))
    return None


def _resolve_directory(path: Path) -> DatasetSource:
    tables = list_tables(path)
    for directory in () if tables else (path / "text", path):
        if (directory / "train.txt").exists():
            return DatasetSource(
                "MMSD", path, _map_tables_to_splits(sorted(directory.glob("*.txt")))
            )
    if not tables and (metadata_tables := _find_imagefolder_tables(path)):
        return DatasetSource("imagefolder", path, metadata_tables)
    if [table.name for table in tables] in (["test.json"], ["reddit_test.json"]):
        return DatasetSource("RedEval", path, {tables[0]: "test"}, directory=path)
    if len(tables) == 1 and not infer_split(tables[0].stem):
        return replace(resolve_dataset(str(tables[0])), directory=path)
    for subdirectory, name in (("mmsd-v2", "MMSD2.0"), ("data", "table")):
        if not tables and (path / subdirectory).is_dir():
            return _resolve_split_tables(name, path, path / subdirectory)
    return _resolve_split_tables("table", path, path)


def _find_imagefolder_tables(root: Path) -> dict[Path, str | None]:
    """Return the tables of a Hugging Face `imagefolder`, with the splits that `datasets` infers.

    Its loader is not used: it reads the caption `NA` as null, and fails on one missing image.
    """
    metadata_paths = sorted(chain(root.glob("[!.]*/metadata.*"), root.glob("[!.]*/*/metadata.*")))
    metadata_paths = [path for path in metadata_paths if path.suffix in TABLE_SUFFIXES]
    if not metadata_paths:
        return {}
    from datasets.data_files import get_data_patterns, resolve_pattern

    base = str(root.resolve())
    tables = dict[Path, str | None]()
    for split, patterns in get_data_patterns(base).items():
        for pattern in patterns:
            with suppress(FileNotFoundError):
                matches = (Path(file).relative_to(base) for file in resolve_pattern(pattern, base))
                tables |= {
                    root / file: SPLITS[split] for file in matches if file.stem == "metadata"
                }
    tables |= {path: "shift" for path in metadata_paths if path.parent.name == "shift"}
    if unassigned := [path for path in metadata_paths if path not in tables]:
        raise InputError(f"{unassigned[0]} is not in a train, valid or test directory. Move it.")

    def get_split_directory(table: Path) -> str | None:
        return next(filter(infer_split, table.relative_to(root).parts), None)

    for first, second in combinations(tables, 2):
        directories_differ = get_split_directory(first) != get_split_directory(second)
        if tables[first] == tables[second] and (
            directories_differ or first.parent == second.parent
        ):
            raise InputError(
                f"{first} and {second} could each be the {tables[first]} split. Remove one."
            )
    return tables


def _find_arrow_tables(root: Path) -> dict[Path, str | None]:
    import datasets

    datasets.disable_progress_bars()
    try:
        saved = datasets.load_from_disk(str(root), keep_in_memory=False)
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{root} is not a valid saved dataset ({error}). Save it again.") from None
    splits = saved.items() if isinstance(saved, datasets.DatasetDict) else [("", saved)]
    return {
        root / name / Path(file["filename"]).name: SPLITS.get(name, name) or infer_split(root.name)
        for name, dataset in splits
        for file in dataset.cache_files
    }


def _is_more(path: Path) -> bool:
    """Detect a MORE table: it has no header or TURBO's, unlike a user's `train_df.tsv`."""
    if path.name not in ("train_df.tsv", "val_df.tsv", "test_df.tsv"):
        return False
    cells = read_first_cells(path)
    if not match_columns(cells, {}):
        return len(cells) == 3
    names = set(map(normalize_name, cells)) - {"", "unnamed0", "targetofsarcasm"}
    return names == {"pid", "text", "explanation"}


def read_first_cells(path: Path) -> list[str]:
    with path.open("rb") as file:
        return file.readline(100_000).replace(b"\0", b"").decode(errors="ignore").split("\t")


def list_tables(directory: Path) -> list[Path]:
    return sorted(filter(_is_table, directory.iterdir()))


def _is_table(path: Path) -> bool:
    is_hidden = path.name.startswith((".", "~$"))
    return path.suffix.lower() in TABLE_SUFFIXES and path.suffix != ".txt" and not is_hidden


def _map_tables_to_splits(paths: list[Path]) -> dict[Path, str | None]:
    """Infer each table's split. Several tables form one split only if numbered as shards."""
    tables: dict[Path, str | None] = {}
    for split in dict.fromkeys(SPLITS.values()):
        split_paths = [path for path in paths if infer_split(path.stem) == split]
        if len({SHARD_PATTERN.sub(r"#\1", path.stem) + path.suffix for path in split_paths}) > 1:
            raise InputError(
                f"{' and '.join(map(str, split_paths))} could each be the {split} split. Keep only "
                f"one, or name them as shards: {split}-1, {split}-2."
            )
        tables |= dict.fromkeys(split_paths, split)
    return tables


def _resolve_split_tables(name: str, root: Path, directory: Path) -> DatasetSource:
    tables = list_tables(directory)
    if not tables:
        return DatasetSource(name, root, _find_split_directories(directory), directory=directory)
    split_tables = _map_tables_to_splits(tables)
    unassigned = [table for table in tables if table not in split_tables]
    # With train and test present, an extra table may be a sample submission. `read_rows` checks.
    if unassigned and not {"train", "test"} <= set(split_tables.values()):
        raise InputError(
            f"{directory} contains tables that are not named train, valid or test: "
            f"{', '.join(table.name for table in unassigned)}. Specify the path of the one to read."
        )
    return DatasetSource(name, root, split_tables, directory=directory)


def _find_split_directories(directory: Path) -> dict[Path, str | None]:
    """Return the tables of a dataset with one subdirectory per split, such as `dev/posts.csv`."""
    paths = [path for path in sorted(directory.glob("[!.]*/*")) if _is_table(path)]
    if not paths:
        raise InputError(
            f"{directory} contains no table of posts. Add one with the captions and labels of the "
            "images; see docs/data.md."
        )
    if len({path.parent for path in paths}) == 1:
        raise InputError(
            f"{directory} contains no table, but {paths[0].parent} does. Specify that directory, "
            f"and {directory} as data.pictures (--pictures for `s3msd`)."
        )
    tables = {path: infer_split(path.parent.name) for path in paths}
    if len(set(tables.values()) - {None}) < len(tables):
        raise InputError(
            f"{directory} contains no table, but its subdirectories do: "
            f"{', '.join(map(str, paths))}. Keep one table in each of train/, valid/ and test/, or "
            "specify the path of one table."
        )
    return tables


def _resolve_hub_dataset(source: str) -> DatasetSource:
    from s3msd.utils import hub

    name = source.partition("@")[0]
    if (
        not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        or Path(name).suffix.lower() in TABLE_SUFFIXES
        or Path(name).parent.exists()
    ):
        repository = GITHUB_REPOSITORIES.get(Path(source).name)
        hint = f" Its authors publish it at https://github.com/{repository}." if repository else ""
        raise InputError(f"{source} does not exist. Put the data there, or correct its path.{hint}")
    config = HUB_CONFIGS.get(name)
    patterns = [f"{config}/*.parquet" if config else "*.parquet"]
    return resolve_dataset(str(hub.download_snapshot(source, patterns, repo_type="dataset")))
