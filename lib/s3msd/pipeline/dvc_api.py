"""Select, reproduce and list a pipeline's stages through DVC's Python API."""

import os
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from unittest.mock import patch

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.repo.reproduce import plan_repro

from s3msd.config.paths import FAILURE_LOG_VARIABLE
from s3msd.config.pipeline import PipelineConfig
from s3msd.utils.errors import InputError


def reproduce_stages(pipeline: Path, *stages: str, pull: bool = False) -> None:
    """Run `dvc repro --keep-going` on `stages` (default: all). Raise with each failure's cause."""
    with NamedTemporaryFile("r", encoding="utf-8") as failure_log:
        os.environ[FAILURE_LOG_VARIABLE] = failure_log.name
        try:
            # DVC would ignore SIGINT while a stage runs, and then start the next stage.
            with Repo() as repo, patch("dvc.stage.run.signal"):
                repo.scm_context.quiet = True  # Suppress the `git add` and `dvc push` hints.
                repo.reproduce(_format_targets(pipeline, stages), pull=pull, on_error="keep-going")
        except DvcException as error:
            cause = f": {error.__cause__}" if error.__cause__ else ""
            raise InputError(f"\nDVC: {error}{cause}{failure_log.read()}") from None


def list_stale_stages(pipeline: Path, changed_paths: set[Path], *stages: str) -> list[str]:
    """Return the notebooks of changed and downstream stages. `dvc repro --dry` omits the latter."""
    with Repo() as repo, repo.lock:
        graph = repo.index.graph
        stale = dict[Any, str]()
        target_stages = [
            stage
            for target in _format_targets(pipeline, stages)
            for stage in repo.stage.collect(target)
        ]
        for stage in plan_repro(graph, target_stages):
            notebook = (stage.cmd or "").partition("notebooks/")[2]
            # `check` reruns after any edit, but its output is constant.
            is_downstream = any(
                upstream.name != "check" for upstream in stale.keys() & graph[stage]
            )
            dependencies = {Path(dep.fs_path).resolve() for dep in stage.deps}
            if notebook and (is_downstream or dependencies & changed_paths or stage.status()):
                stale[stage] = notebook
    return list(stale.values())


def _format_targets(pipeline: Path, stages: tuple[str, ...]) -> list[str]:
    file = pipeline / "dvc.yaml"
    return [f"{file}:{stage}" for stage in stages] or [str(file)]


def get_target_stages(params: PipelineConfig, seed: int | None, method: str | None) -> list[str]:
    """Return the final stages of the selected runs. DVC names matrix stages by list index."""
    if seed is None and method is None:
        return []
    later_stages = [
        f"evaluate@run{{}}-iteration{index}" for index in range(len(params.later_iterations))
    ]
    stage_templates = {
        "iterated": ["first_evaluate@run{}-iteration0", *later_stages],
        "matched": ["matched_evaluate@run{}-iteration0"],
        "verified": ["verify@run{}"],
        "explained": ["score_explanations@run{}"],
        "probed": ["probe@run{}"],
    }
    selected_runs = params.filter_runs(seed, method).runs
    return ["evaluate_untrained"] + [
        template.format(getattr(params.runs, run_type).index(run))
        for run_type, templates in stage_templates.items()
        for run in getattr(selected_runs, run_type)
        for template in templates
    ]
