"""Find a model's files, in a local directory or on the Hugging Face Hub."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import cached_assets_path, is_offline_mode, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_files, hash_values
from s3msd.utils.io import read_json

MODEL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
FINGERPRINT_PATTERNS = [
    "*.safetensors",
    "pytorch_model*",
    "config.json",
    "tokenizer*",
    "*processor_config*",
]
COMMIT_DIGITS = 40


def download_snapshot(
    name: str, patterns: list[str], repo_type: str = "model", revision: str = "main"
) -> Path:
    """Return the directory of `name` or `name@revision`, with no request if it is cached.

    A cached snapshot must match the last of `patterns`, since another program may have fetched
    only the config. Missing files are downloaded from the same commit.
    """
    if Path(name).is_dir():
        return Path(name)
    name, _, pinned_revision = name.partition("@")
    download = partial(
        snapshot_download,
        name,
        repo_type=repo_type,
        revision=pinned_revision or revision,
        allow_patterns=patterns,
    )
    try:
        with suppress(LocalEntryNotFoundError):
            directory = Path(download(local_files_only=True))
            if any(directory.rglob(patterns[-1])):
                return directory
            return Path(download(revision=directory.name))
        return Path(download())
    except Exception as error:
        cause = f"could not be downloaded from the Hugging Face Hub ({type(error).__name__})"
        if is_offline_mode():
            cause = "has not been downloaded from the Hugging Face Hub"
        raise InputError(
            f"{name!r} is not a directory, and {cause}. Check the name, or run `make fetch` with "
            "network access."
        ) from None


def download_latest(name: str, patterns: list[str]) -> Path:
    """Query the Hub before the cache, since users upload new versions of an adapter."""
    repository, _, revision = name.partition("@")
    with suppress(Exception):  # `download_snapshot` then uses the cache, or reports the error.
        return Path(
            snapshot_download(repository, revision=revision or "main", allow_patterns=patterns)
        )
    return download_snapshot(name, patterns)


def download_model(name: str, revision: str = "main") -> Path:
    return download_snapshot(name, MODEL_FILES, revision=revision)


def download_encoder(name: str) -> Path:
    """Download a CLIP or SigLIP model. Older checkpoints may have no safetensors."""
    directory = download_model(name)
    if not any(directory.glob("*.safetensors")):
        directory = download_snapshot(name, ["pytorch_model.bin"])
    config = directory / "config.json"
    if not config.exists() or read_json(config).get("model_type") not in ("clip", "siglip"):
        raise InputError(f"methods: the encoder {name} is neither a CLIP nor a SigLIP.")
    return directory


def download_config(name: str, revision: str = "main") -> Path:
    return download_snapshot(name, ["config.json"], revision=revision)


def get_model_revision(directory: Path) -> str:
    """Return the Hub commit of a snapshot, or else a path-independent hash of the model's files."""
    if directory.parent.name == "snapshots":
        return directory.name
    files = sorted(path for pattern in FINGERPRINT_PATTERNS for path in directory.glob(pattern))
    return hash_values(list(hash_files(files).values()))


def get_local_model_pointer(name: str, revision: str) -> Path:
    """Return the file that stores a local model's path, which exports omit."""
    return Path(cached_assets_path("s3msd", "models")) / f"{hash_values(name, revision)}.json"
