"""Figures of the report notebook."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

from s3msd.evaluation.metrics import compute_grouped_metrics
from s3msd.evaluation.prediction_files import read_published_tables
from support.factories import ROOT, import_notebook_definitions


def test_f1_figure_shows_baseline_means():
    predictions = read_published_tables(ROOT / "results/scenes-all/predictions")
    scores = compute_grouped_metrics(predictions, by=["method", "seed", "iteration", "split"])
    figure = import_notebook_definitions("07_report").plot_f1_by_iteration(scores)
    [legend] = figure.legends
    panels = figure.axes
    names = [text.get_text() for text in legend.texts]
    styles = dict(zip(names, (line.get_linestyle() for line in legend.legend_handles), strict=True))
    assert styles["s3"] == styles["star"] == "-"
    assert [axes.get_title() for axes in panels] == ["valid", "test", "shift"]
    for axes in panels:
        f1 = scores[scores["split"] == axes.get_title()].groupby("method")["f1"].mean()
        f1_by_style = {
            line.get_linestyle(): line.get_ydata()[0]
            for line in axes.lines
            if len(line.get_ydata())
        }
        for method in ("text-only", "label-only"):
            assert f1_by_style[styles[method]] == pytest.approx(f1[method], abs=0.01)


def test_f1_figure_joins_only_consecutive_iterations():
    predictions = read_published_tables(ROOT / "results/sarcnet-loop/predictions")
    scores = compute_grouped_metrics(predictions, by=["method", "seed", "iteration", "split"])
    connected_iterations = {}
    for axes in import_notebook_definitions("07_report").plot_f1_by_iteration(scores).axes:
        lines = [line for line in axes.lines if line.get_linestyle() == "-"]
        connected_iterations[axes.get_title()] = {tuple(line.get_xdata()) for line in lines} - {()}
    assert connected_iterations == {"valid": {(0, 1, 2, 3)}, "test": set()}


def test_pdf_embeds_no_type_3_font():
    import_notebook_definitions("07_report")  # The import sets the Matplotlib theme.
    figure = Figure()
    figure.text(0, 0, "macro-F1")
    figure.savefig("figure.pdf")
    pdf = Path("figure.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
