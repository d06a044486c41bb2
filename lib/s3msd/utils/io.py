"""Atomic writes, and versioned JSON and JSON Lines files."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from s3msd.utils.errors import InputError

FORMAT_VERSION = 5
"""Each version adds fields with backward-compatible defaults. See docs/api.md."""
VERSION_5_FORMATS = {"adapter", "report", "gpu-check"}
"""The others are still written as version 4: a new header on posts would rerun every stage."""
LFS_HEADER = b"version https://git-lfs"
CACHE_DIRECTORY = Path(".cache")
"""Results keyed by a hash of their inputs. It is safe to delete."""


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    if path.is_symlink() and path.is_dir():
        path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        _flush_files(temporary_path)
        _replace_path(temporary_path, path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def _flush_files(path: Path) -> None:
    """Call `fsync`, since a full disk may be reported only then."""
    for child in [path, *path.rglob("*")]:
        if child.is_file() and not child.is_symlink():
            with child.open("rb") as file:
                os.fsync(file.fileno())


def _replace_path(source: Path, path: Path) -> None:
    """Rename an existing directory before deleting it, so that a kill leaves no partial one."""
    if not path.is_dir():
        source.replace(path)
        return
    backup = path.rename(source.with_name(f"{source.name}-old"))
    source.replace(path)
    shutil.rmtree(backup)


def write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def validate_exists(path: Path) -> None:
    if not path.exists():
        raise InputError(
            f"{path} does not exist yet. Run `dvc repro` to create it. In a notebook, check the "
            "profile, the method, the seed and the iteration in the first cell."
        )


def read_json(path: Path) -> Any:
    validate_exists(path)
    return json.loads(path.read_text(encoding="utf-8"))


def build_header(format_name: str) -> dict[str, Any]:
    version = FORMAT_VERSION if format_name in VERSION_5_FORMATS else 4
    return {"format": f"s3msd.{format_name}", "version": version}


def write_versioned_json(path: Path, format_name: str, values: dict[str, Any]) -> None:
    write_json(path, build_header(format_name) | values)


def read_versioned_json(path: Path, format_name: str) -> dict[str, Any]:
    values: dict[str, Any] = read_json(path)
    check_format(path, values, format_name)
    return values


def write_jsonl(
    path: Path, format_name: str, rows: Iterable[dict[str, Any]], **metadata: str
) -> None:
    """Write a header line with the format, version and `metadata`, then one line per row."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.write(json.dumps(build_header(format_name) | metadata) + "\n")
        for row in rows:
            file.write(json.dumps(row) + "\n")


def read_jsonl(path: Path, format_name: str) -> list[dict[str, Any]]:
    validate_exists(path)
    with path.open(encoding="utf-8") as file:
        check_format(path, json.loads(file.readline() or "{}"), format_name)
        return [json.loads(line) for line in file]


def read_header(path: Path) -> dict[str, Any]:
    with path.open(encoding="utf-8") as file:
        return dict(json.loads(file.readline()))


def validate_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_HEADER)) == LFS_HEADER:
            raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull` to get its content")


def read_adapter_metadata(adapter: Path) -> dict[str, Any]:
    """Validate the adapter's files, and return its `s3msd.json`."""
    for name in ("s3msd.json", "adapter_config.json", "adapter_model.safetensors"):
        path = adapter / name
        if not path.is_file():
            raise InputError(f"{adapter} has no {name}. Pass an export, such as models/scenes.")
        validate_not_lfs_pointer(path)
        try:
            if path.suffix == ".json":
                read_json(path)
            else:
                safe_open(path, "numpy")
        except (ValueError, SafetensorError):
            raise InputError(f"{path} is truncated or corrupt. Copy or export it again.") from None
    return read_versioned_json(adapter / "s3msd.json", "adapter")


def check_format(path: Path, header: dict[str, Any], format_name: str) -> None:
    if header.get("format") != f"s3msd.{format_name}":
        raise InputError(
            f"{path} is not an s3msd {format_name} file. Delete it and run `dvc repro`."
        )
    if header.get("version", 1) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {header['version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade s3msd."
        )
