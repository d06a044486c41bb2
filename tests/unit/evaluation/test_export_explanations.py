"""`results/export_explanations.py`, and the explanations that it published."""

import runpy
import sys

import pandas as pd
import pytest

import s3msd
from support.factories import ROOT

SCRIPT = runpy.run_path(str(ROOT / "results/export_explanations.py"))
CAPTION = "Just love waiting an hour for the bus!"


@pytest.mark.parametrize(
    ("explanation", "caption", "expected"),
    [
        ("Nobody likes waiting an hour.", CAPTION, "Nobody likes waiting an hour."),
        ("They hate WAITING an hour, for sure.", CAPTION, "They hate [quote] sure."),
        (f'It says "{CAPTION}" and "{CAPTION}"', CAPTION, 'It says "[quote]!" and "[quote]!"'),
        ("It says happy Monday.", "Happy Monday", "It says [quote]."),
        ("The writer feels sad.", "", "The writer feels sad."),
        ("", CAPTION, ""),
        ("作者说等公交车很烦", "我最爱等公交车了", "作者说[quote]很烦"),
    ],
)
def test_mask_quotes_masks_only_long_or_complete_quotes(explanation, caption, expected):
    assert SCRIPT["mask_quotes"](explanation, caption) == expected


def test_main_writes_masked_test_rows_of_last_iteration(monkeypatch):
    rows = [("valid", "s3", 2), ("test", "s3", 2), ("test", "s3", 0), ("test", "star", 2)]
    answers = pd.DataFrame(rows, columns=["split", "method", "iteration"]).assign(
        id=list("abcd"), label=1, prediction=0, caption=CAPTION, explanation=f"It says {CAPTION}"
    )
    monkeypatch.setattr(s3msd, "answers", lambda _: answers)
    monkeypatch.setattr(sys, "argv", ["export_explanations.py", "runs/mine", "s3"])
    SCRIPT["main"]()
    assert pd.read_csv("results/mine/explanations.csv").to_dict("records") == [
        {"id": "b", "label": 1, "prediction": 0, "explanation": "It says [quote]!"}
    ]


@pytest.mark.parametrize("profile", ["sarcnet-pooled", "sarcnet-warm-start"])
def test_published_explanations_match_predictions_and_verdicts(profile):
    directory = ROOT / "results" / profile
    explanations = pd.read_csv(directory / "explanations.csv", index_col="id")
    predictions = pd.read_csv(directory / "predictions/star-seed0.csv", index_col="id")
    test_predictions = predictions.query("split == 'test' and iteration == iteration.max()")
    assert explanations["prediction"].equals(test_predictions["prediction"])
    verdicts = pd.read_csv(directory / "verdicts.csv", index_col="id")
    assert verdicts["explanation"].equals(explanations["explanation"][verdicts.index])
