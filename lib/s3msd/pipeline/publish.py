"""Copy a report to `results/`, replacing the published runs or adding to them."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pandas as pd

from s3msd.config.pipeline import PipelineConfig
from s3msd.evaluation.prediction_files import RUN_FILE_PATTERN
from s3msd.migrations import migrate_report_params
from s3msd.pipeline.executor import execute_notebook
from s3msd.utils.errors import InputError
from s3msd.utils.io import (
    CACHE_DIRECTORY,
    read_json,
    read_versioned_json,
    write_atomically,
    write_json,
)
from s3msd.utils.plugins import hash_custom_files
from s3msd.utils.redaction import redact_private_values

SHARED_SETTINGS = (
    *("data", "model", "prompt", "bootstrap", "guards", "focus", "train"),
    *("evaluate", "experiments", "later_iterations"),
)
"""The parameter groups that must be equal for runs to share a table."""


def replace_results(report: Path, directory: Path, params: PipelineConfig) -> None:
    """Replace the published runs in `directory` with `report`. Preserve user-added files."""
    with write_atomically(directory) as temporary_path:
        if directory.exists():
            shutil.copytree(directory, temporary_path, symlinks=True)
        for path in [
            *temporary_path.glob("predictions/*.csv"),
            *temporary_path.glob("findings/*/*.csv"),
        ]:
            if re.fullmatch(RUN_FILE_PATTERN, path.name):
                path.unlink()
        shutil.copytree(report, temporary_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
        metadata = redact_private_values(read_json(report / "run.json"))
        write_json(temporary_path / "run.json", metadata | _get_git_revision(params))
        rebuild_report(temporary_path)


def add_to_results(report: Path, directory: Path, params: PipelineConfig) -> None:
    """Add the runs of `report` to `directory`, each with its commit, and rebuild the tables."""
    new = read_json(report / "run.json") | {"params": redact_private_values(params.model_dump())}
    new |= _get_git_revision(params)
    metadata_file = directory / "run.json"
    old = (
        redact_private_values(read_versioned_json(metadata_file, "report"))
        if metadata_file.exists()
        else new
    )
    differences = find_config_differences(old, new)
    if metadata_file.exists() and not _read_evaluated_posts(directory).equals(
        _read_evaluated_posts(report)
    ):
        differences.append("data")
    if differences:
        raise InputError(
            f"{directory} was made with another `{differences[0]}`, so these runs cannot be added. "
            "Restore the settings in its run.json, or move that directory."
        )
    with write_atomically(directory) as temporary_path:
        for source in filter(Path.exists, (directory, report)):
            shutil.copytree(
                source, temporary_path, copy_function=shutil.copyfile, dirs_exist_ok=True
            )
        merged = {key: old.get(key, {}) | new.get(key, {}) for key in ("models", "precisions")}
        merged["runs"] = _get_run_metadata(old) | _get_run_metadata(new)
        write_json(temporary_path / "run.json", new | merged)
        rebuild_report(temporary_path)


def rebuild_report(directory: Path) -> None:
    """Write the tables and figures of a published `directory`, by running the report notebook."""
    notebook = Path("notebooks/07_report.ipynb")
    parameters = {"params_file": "params.yaml", "folder": str(directory), "in_place": True}
    execute_notebook(notebook, CACHE_DIRECTORY / notebook.name, parameters)


def find_config_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the parameter groups and model revisions that differ between two `run.json` files."""
    previous = read_report_config(old)
    current = read_report_config(new)
    methods = sorted({name.rpartition("-seed")[0] for name in old["runs"]})
    changed_models = [
        name
        for name, revision in old["models"].items()
        if new["models"].get(name, revision) != revision
    ]
    return [
        *(key for key in SHARED_SETTINGS if getattr(previous, key) != getattr(current, key)),
        *(
            f"methods.{name}"
            for name in methods
            if previous.methods[name] != current.methods.get(name)
        ),
        *(f"{name} revision" for name in changed_models),
    ]


def read_report_config(metadata: dict[str, Any]) -> PipelineConfig:
    return PipelineConfig.model_validate(migrate_report_params(metadata["params"]))


def _read_evaluated_posts(report: Path) -> pd.DataFrame:
    """Return the posts' ids and labels, since two datasets may have the same redacted path."""
    return pd.read_csv(report / "predictions/zero-shot-seed0.csv", usecols=["split", "id", "label"])


def _get_run_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    git_revision = {key: metadata[key] for key in ("commit", "code_edited_since_commit")}
    return {name: git_revision | run for name, run in metadata["runs"].items()}


def _get_git_revision(params: PipelineConfig) -> dict[str, str | bool]:
    """Return the commit, and whether any code that the runs used is modified or untracked."""
    code_files = {params.methods[run.method].code for run in params.runs.trained}
    custom_files = [path for file in code_files if file for path in hash_custom_files(file)[0]]
    is_tracked = all(_run_git("ls-files", path).stdout for path in custom_files)
    return {
        "commit": _run_git("rev-parse", "HEAD").stdout.strip(),
        "code_edited_since_commit": has_uncommitted_code(*custom_files) or not is_tracked,
    }


def has_uncommitted_code(*custom_files: str) -> bool:
    paths = ["--", "lib", "notebooks", "dvc.yaml", *custom_files]
    is_modified = _run_git("diff", "--quiet", "HEAD", *paths).returncode
    return bool(
        is_modified or _run_git("ls-files", "--others", "--exclude-standard", *paths).stdout
    )


def _run_git(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["git", *arguments], capture_output=True, text=True, check=False)
