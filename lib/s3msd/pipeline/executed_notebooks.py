"""`make story`: copy one run's executed notebooks to `story/`, with their outputs."""

import re
import shutil
from base64 import b64decode
from pathlib import Path

import nbformat

from s3msd.config.paths import RunPaths
from s3msd.config.pipeline import PipelineConfig
from s3msd.utils.errors import InputError
from s3msd.utils.io import write_atomically

TRACKED_DIRECTORY = Path("story")
MAX_BYTES = 5_000_000
LOCAL_PATH = re.compile(r"(?<![\w/+:.<])/(home|Users|root|tmp|var|opt|mnt|work)/")


def get_output_directory(params: PipelineConfig) -> Path:
    """Return `story/` only for the built-in dataset: git tracks it, and notebooks display posts."""
    data = params.data
    other_inputs = (
        data.shift or data.references or data.avoid or data.pictures or params.model.adapter
    )
    is_built_in = Path(data.path) in (Path("data/scenes"), Path("data/scenes/scenes.csv"))
    if is_built_in and not other_inputs:
        return TRACKED_DIRECTORY
    return RunPaths(params.name).root / "story"


def write_executed_notebooks(params: PipelineConfig, output_directory: Path) -> None:
    """Copy the notebooks of the exported run's last iteration, which uses all three losses."""
    run = params.exported_run
    executed_directory = RunPaths(params.name).root / "notebooks"
    iteration = params.get_last_iteration(run)
    run_suffix = f"-seed{run.seed}-iter{iteration}"
    suffixes = ("", f"-{run.method}{run_suffix}", run_suffix)
    note = (
        f"> This copy shows **iteration {iteration} of {iteration}** of `{run.method}`, "
        f"seed {run.seed}. The pipeline injected the second cell below, which overrides the first."
    )
    with write_atomically(output_directory) as temporary_path:
        temporary_path.mkdir()
        for source in sorted(Path("notebooks").glob("*.ipynb")):
            candidates = [
                executed_directory / f"{source.stem}{suffix}.ipynb" for suffix in suffixes
            ]
            if executed_path := next(filter(Path.exists, candidates), None):
                text = _render_notebook(
                    executed_path, note if executed_path != candidates[0] else None
                )
                if output_directory == TRACKED_DIRECTORY and (
                    LOCAL_PATH.search(text) or f"{Path.cwd()}/" in text
                ):
                    raise InputError(
                        f"{executed_path} contains an absolute path. Use relative paths."
                    )
                (temporary_path / source.name).write_text(text, encoding="utf-8")
        _save_first_figure(
            executed_directory / "09_try_your_own.ipynb", temporary_path / "answer.png"
        )
        if sum(path.stat().st_size for path in temporary_path.iterdir()) > MAX_BYTES:
            raise InputError(f"The notebooks exceed {MAX_BYTES // 10**6} MB. Display fewer images.")
        for path in output_directory.glob("*"):  # Preserve files that the user added.
            if not (temporary_path / path.name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy)(
                    path, temporary_path / path.name
                )


def _save_first_figure(notebook: Path, path: Path) -> None:
    """Write the first PNG output of `notebook` to `path`, for the README."""
    cells = nbformat.read(notebook, as_version=4).cells if notebook.exists() else []
    outputs = (output.get("data", {}) for cell in cells for output in cell.get("outputs", []))
    if figure := next((data["image/png"] for data in outputs if "image/png" in data), None):
        path.write_bytes(b64decode(figure))


def _render_notebook(path: Path, note: str | None) -> str:
    """Return the notebook's JSON without papermill's timings, with `note` above its parameters."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata.pop("papermill", None)
    cells = []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if note and "parameters" in tags:
            cells.append(nbformat.v4.new_markdown_cell(note))
        if "injected-parameters" in tags:  # They must not override the reader's own post.
            cell.source = re.sub(r"(picture|caption) = None\n", "", cell.source)
        cells.append(cell)
    for index, cell in enumerate(cells):
        cell.metadata = {}
        cell.id = f"cell-{index}"
    notebook.cells = cells
    return f"{nbformat.writes(notebook)}\n"
