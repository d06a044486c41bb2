"""Warnings and summaries for the report, the export and the end of a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from s3msd.config.paths import RunPaths

COLLAPSE_THRESHOLD = 0.95


def find_collapsed_label(run: pd.DataFrame) -> int | None:
    """Return the label that `run` predicts for nearly every post, if any."""
    for label in (0, 1):
        predicted_rate = (run["prediction"] == label).mean()
        true_rate = (run["label"] == label).mean()
        # A rare class is rarely predicted anyway, so the run must also miss half of that class.
        if predicted_rate >= COLLAPSE_THRESHOLD and 1 - predicted_rate < (1 - true_rate) / 2:
            return label
    return None


def format_collapse_warning(run: pd.DataFrame, disabled_guards: Sequence[str] = ()) -> str | None:
    """Warn of label collapse in validation predictions, and suggest the `disabled_guards`."""
    answer = find_collapsed_label(run)
    if answer is None:
        return None
    fraction = (run["prediction"] == answer).mean()
    hint = f" Or enable {', '.join(disabled_guards)}." if disabled_guards else ""
    return (
        f'It answers "{("no", "yes")[answer]}" to {fraction:.0%} of the validation posts. Give it '
        f"more posts or epochs, or lower the learning rate.{hint}"
    )


def get_label_supervised_methods(params: dict[str, Any]) -> set[str]:
    """Return the iterated methods for which `guards.fit_label` makes Eq. 2 select every post."""
    has_choices = any(turn.get("choices") for turn in params["prompt"]["turns"])
    if not (has_choices and params["guards"].get("fit_label")):
        return set()
    return {run["method"] for run in params["runs"]["iterated"]}


def format_results(paths: RunPaths) -> str:
    """Format the final metrics and the report's paths."""
    tables = paths.report / "tables"
    if (tables / "main.csv").exists():
        heading = "Macro-F1"
        rows = pd.read_csv(tables / "main.csv", dtype=str).rename(columns={"macro F1": heading})
    else:
        heading = "BLEU-4"
        rows = pd.read_csv(tables / "references.csv", dtype=str).query("writer == 'trained'")
    scores = rows.pivot(index="method", columns="split", values=heading)
    scores = scores.filter(["valid", "test", "shift", "subset"])
    text = scores.rename_axis(index=None, columns=heading).to_string(na_rep="")
    if (tables / "advice.csv").exists():
        text += f"\n\n{pd.read_csv(tables / 'advice.csv')['advice'].item()}"
    notebook = paths.root / "notebooks" / "07_report.ipynb"
    return f"\n{text}\n\nReport: {notebook}, and {paths.report}/\nPosts:  {paths.posts_page}"


def format_run_summary(paths: RunPaths) -> str:
    program = ".venv/bin/s3msd" if Path(".venv").is_dir() else "s3msd"
    arguments = f'predict {paths.model} --image docs/example.png --text "So that was delightful."'
    return f"{format_results(paths)}\nModel:  {paths.model}\n\nTry it: {program} {arguments}"
