"""Read what earlier format versions stored. docs/api.md lists the current formats."""

from pathlib import Path
from typing import Any

from s3msd.utils.errors import InputError
from s3msd.utils.hub import COMMIT_DIGITS
from s3msd.utils.io import read_json

Metadata = dict[str, Any]
"""The content of an adapter's s3msd.json."""


def has_legacy_chat_format(metadata: Metadata) -> bool:
    """Before version 3, questions were tokenized without their markers, and "\\n" ended a reply."""
    return bool(metadata.get("version", 1) < 3)


def is_fast_path(metadata: Metadata) -> bool:
    """Before version 5, every adapter was trained on the fast path."""
    return bool(metadata.get("fast_path", True))


def has_comparable_revision(metadata: Metadata) -> bool:
    """Before version 4, a local model's revision hashed its mtimes, which any copy changes."""
    return metadata.get("version", 1) >= 4 or len(metadata["base_revision"]) == COMMIT_DIGITS


def migrate_precision(metadata: Metadata, precision: str) -> str:
    """Before version 3, `auto` selected float32 where it now selects float16."""
    return "float32" if metadata.get("version", 1) < 3 and precision == "float16" else precision


def migrate_inference_config(metadata: Metadata, adapter: Path) -> Metadata:
    """Add the prompt to a run's adapter. Before version 4, only the run's report stored it."""
    if "prompt" in metadata:
        return metadata
    method_directory = (
        adapter.resolve().parent.parent.parent
    )  # runs/NAME/METHOD/seed0/iter1/adapter
    report_path = method_directory.parent / "report" / "run.json"
    params = read_json(report_path)["params"] if report_path.exists() else {"methods": {}}
    method = params["methods"].get(method_directory.name)
    if not method or method.get("retrieves") or method.get("description"):
        raise InputError(f"{adapter}/s3msd.json has no `prompt` field. Use a model under models/.")
    return metadata | {
        "model": params["model"],
        "prompt": params["prompt"],
        "explains": method.get("explains", True),
        "generation_batch": params["compute"]["generation_batch"],
    }


def migrate_report_params(params: dict[str, Any]) -> dict[str, Any]:
    """Give each key that a report's `params` lack the value that its runs behaved as."""
    defaults = {"guards": {"fit_label": False}, "train": {"over_tokens": "mean"}}
    return params | {group: values | params[group] for group, values in defaults.items()}
