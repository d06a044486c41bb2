"""Content hashes, for cache keys, fingerprints and seeds."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from s3msd.utils.io import CACHE_DIRECTORY, read_json, write_json


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hash_files(paths: Iterable[Path]) -> dict[str, str]:
    """Hash each file. In a DVC project, cache the hash until its size, mtime or ctime changes."""
    cache_path = CACHE_DIRECTORY / "file-hashes.json"
    stats = {}
    for path in paths:
        stat = path.stat()
        stats[str(path)] = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    cached = read_json(cache_path) if stats and cache_path.exists() else {}
    if stale := [name for name in stats if cached.get(name, [])[1:] != stats[name]]:
        cached |= {name: [hash_file(Path(name)), *stats[name]] for name in stale}
        if Path(".dvc").is_dir():
            write_json(cache_path, cached)
    return {name: cached[name][0] for name in stats}


def hash_values(*values: object) -> str:
    """Hash values by their `repr`, which must not depend on the process."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def derive_seed(*values: object) -> int:
    """Derive a seed from `values` alone, so that order and batching do not affect sampling."""
    return int(hash_values(*values)[:8], 16)
