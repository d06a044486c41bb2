"""The warnings and advice tables of the report notebook."""

import pandas as pd
import pytest

from support.factories import (
    DEFAULTS,
    build_config,
    import_notebook_definitions,
    load_profile_values,
)

report = import_notebook_definitions("07_report")
LABELS = [0, 1] * 20


def collect_warnings(answers, labels=LABELS, text_only=None, descriptions=range(40), split="valid"):
    """Return the second and third word of each warning for an `s3` run with these `answers`."""

    def make_run(method, predictions):
        keys = {"method": method, "seed": 0, "iteration": 1, "split": split, "id": range(40)}
        return pd.DataFrame(keys | {"label": labels, "prediction": predictions})

    run = make_run("s3", answers)
    baseline_run = make_run("text-only", text_only or [1 - label for label in labels])
    reasons = run.assign(picture=range(40), description=list(descriptions))
    config = build_config().model_dump()
    table = report.build_warnings_table(pd.concat([run, baseline_run]), reasons, config)
    assert set(table["method"]) <= {"s3"}
    return [" ".join(warning.split()[1:3]) for warning in table["warning"]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"answers": LABELS}, []),
        ({"answers": [0] * 39 + [1]}, ['answers "no"']),
        ({"answers": [1] * 40, "text_only": LABELS}, ['answers "yes"', "scores below"]),
        ({"answers": [0] * 39 + [1], "labels": [0] * 39 + [1]}, []),
        ({"answers": LABELS, "text_only": LABELS}, []),
        (
            {"answers": LABELS, "descriptions": [index % 13 for index in range(40)]},
            ["repeats descriptions:"],
        ),
        ({"answers": LABELS, "descriptions": [index % 14 for index in range(40)]}, []),
        ({"answers": LABELS, "descriptions": [-1] * 40}, []),
        ({"answers": [1] * 40, "split": "test"}, []),
    ],
)
def test_warnings_table_detects_validation_failures(arguments, expected):
    assert collect_warnings(**arguments) == expected


@pytest.mark.parametrize(
    ("profile", "method", "expected_hints"),
    [("photos", "star", []), ("paper", "s3", ["guards.centre", "photos", "`fixed`"])],
)
def test_warnings_table_suggests_only_unused_settings(profile, method, expected_hints):
    keys = {"seed": 0, "iteration": 1, "split": "valid", "id": range(40), "label": LABELS}
    run = pd.DataFrame(keys | {"method": method, "prediction": 1})
    predictions = pd.concat([run, run.assign(method="text-only", prediction=LABELS)])
    reasons = run.assign(picture=range(40), description=0)
    table = report.build_warnings_table(predictions, reasons, load_profile_values(profile))
    text = " ".join(table["warning"])
    assert len(table) == 3
    hints = [hint for hint in ("guards.centre", "photos", "`fixed`") if hint in text]
    assert hints == expected_hints
    assert ("guards" in text) == bool(expected_hints)


@pytest.mark.parametrize(("error_count", "expected"), [(0, "s3"), (2, "s3"), (3, "label-only")])
def test_advice_table_selects_by_validation_f1(error_count, expected):
    def make_run(method, split, flip_count):
        labels = [0, 1] * 50
        answers = [1 - label for label in labels[:flip_count]] + labels[flip_count:]
        keys = {"method": method, "seed": 0, "split": split, "id": range(100)}
        return pd.DataFrame(keys | {"label": labels, "prediction": answers})

    runs = [
        make_run("s3", "valid", error_count),
        make_run("s3", "test", 0),
        make_run("label-only", "test", 50),
    ]
    assert report.build_advice_table(pd.concat(runs), DEFAULTS).empty
    runs.append(make_run("label-only", "valid", 0))
    [advice] = report.build_advice_table(pd.concat(runs), DEFAULTS)["advice"]
    assert advice.startswith(f"Use {expected}. Validation macro-F1 is {100 - error_count}.0 for s3")
    assert ("set export.method to label-only" in advice) == (expected == "label-only")


@pytest.mark.parametrize(("exported_method", "expected"), [("star", "star"), ("label-only", "s3")])
def test_advice_table_breaks_tie_by_exported_method(exported_method, expected):
    keys = {"seed": 0, "split": "valid", "id": range(40), "label": LABELS, "prediction": LABELS}
    methods = ("s3", "star", "label-only")
    runs = pd.concat(pd.DataFrame(keys | {"method": method}) for method in methods)
    table = report.build_advice_table(runs, DEFAULTS | {"export": {"method": exported_method}})
    assert table["method"].item() == expected


def test_advice_table_selects_best_explaining_method():
    keys = {"seed": 0, "split": "valid", "id": range(40), "label": LABELS}
    predictions = {"s3": [1, *LABELS[1:]], "star": LABELS, "label-only": LABELS}
    runs = pd.concat(
        pd.DataFrame(keys | {"method": method, "prediction": answers})
        for method, answers in predictions.items()
    )
    rows = [{"method": method, "seed": 0} for method in ("s3", "star")]
    params = build_config(runs={"iterated": rows}, report={"method": "star"}).model_dump()
    [advice] = report.build_advice_table(runs, params)["advice"]
    assert advice.startswith("Use star.")
    assert "set export.method to star" in advice


@pytest.mark.parametrize(
    ("profile", "expected"), [("paper", "STaR"), ("sarcnet-loop", "Self-training alone")]
)
def test_star_name_requires_rationalization_and_restart(profile, expected):
    assert report.get_display_name("star", load_profile_values(profile)) == expected
