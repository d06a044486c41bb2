"""Significance tests, report tables, and external predictions."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from s3msd.cli import main
from s3msd.evaluation.external_predictions import join_to_posts
from s3msd.evaluation.gather import select_best_of_k
from s3msd.evaluation.metrics import apply_holm_correction, compare_macro_f1
from s3msd.pipeline import publish
from s3msd.records import Post
from s3msd.utils.errors import InputError
from s3msd.utils.io import write_jsonl
from support.factories import (
    ROOT,
    SHARED_DATA,
    copy_notebooks,
    import_notebook_definitions,
    rebuild_report,
    requires_shared_data,
)

report = import_notebook_definitions("07_report")
LABELS = np.arange(400) % 2


def make_predictions(error_counts, method="a"):
    """Return predictions that are incorrect on the first `error_counts[seed]` posts."""
    return pd.concat(
        pd.DataFrame({"id": range(400), "label": LABELS, "seed": seed, "split": "test"}).assign(
            prediction=LABELS ^ (np.arange(400) < error_count), method=method
        )
        for seed, error_count in enumerate(error_counts)
    )


def test_compare_macro_f1_pairs_posts_with_one_seed():
    # The methods differ on 20 of 400 posts, all in one direction. So the difference is a binomial
    # proportion, regardless of the errors that they share.
    shuffled = make_predictions([120]).sample(frac=1, random_state=0)
    comparison = compare_macro_f1(make_predictions([100]), shuffled)
    half_width = 196 * (0.05 * 0.95 / 400) ** 0.5
    assert [comparison[name] for name in ("low", "difference", "high")] == pytest.approx(
        [5 - half_width, 5, 5 + half_width], abs=0.3
    )
    assert np.isnan(comparison["p"])
    self_comparison = compare_macro_f1(make_predictions([9]), make_predictions([9]))
    assert list(self_comparison.values())[:3] == [0, 0, 0]


def test_compare_macro_f1_resamples_by_image():
    # The 20 differing posts share 5 of 100 images, so the interval is twice as wide.
    first, second = (
        make_predictions([error_count]).assign(picture=lambda table: table["id"] // 4)
        for error_count in (100, 120)
    )
    comparison = compare_macro_f1(first.sample(frac=1, random_state=0), second)
    half_width = 196 * (0.05 * 0.95 / 100) ** 0.5
    interval = [comparison["low"], comparison["high"]]
    assert interval == pytest.approx([5 - half_width, 5 + half_width], abs=0.8)


def test_differences_table_applies_holm_correction():
    p_values = pd.Series([0.04, np.nan, 0.01, 0.03, 0.9])
    assert list(apply_holm_correction(p_values)) == pytest.approx(
        [0.09, np.nan, 0.04, 0.09, 0.9], nan_ok=True
    )
    method_rows = make_predictions([41, 50, 63])
    baseline_rows = make_predictions([60, 81, 75], "b")
    predictions = pd.concat([method_rows, baseline_rows, baseline_rows.assign(method="c")])
    table = report.build_differences_table(predictions, "a")
    uncorrected_p_value = compare_macro_f1(method_rows, baseline_rows)["p"]
    assert list(table["p over seeds"]) == [f"{2 * uncorrected_p_value:.3f}"] * 2


def test_zero_shot_threshold_uses_only_validation_split():
    table = pd.DataFrame(
        {
            "split": ["valid"] * 4 + ["test"] * 3,
            "label": [0, 0, 1, 0, 1, 1, 1],
            "probability": [0.01, 0.02, 0.03, 0.04, 0.001, 0.05, 0.06],
        }
    ).assign(method="zero-shot", prediction=0)
    answers = report.add_tuned_zero_shot(table).groupby("method")["prediction"].agg(list)
    assert dict(answers) == {"zero-shot": [0] * 7, "zero-shot-tuned": [0, 0, 0, 1, 0, 1, 1]}


@pytest.mark.slow
def test_main_table_has_subset_without_hosted_model(exported_project, tmp_path):
    project = exported_project.copy(tmp_path / "project")
    assert "subset" not in (project.root / "runs/tiny/report/tables/main.csv").read_text()
    project.edit(experiments={"subset": 2})
    project.run_in_process(only="gather")
    project.run_in_process(only="report")
    main_table = pd.read_csv(project.root / "runs/tiny/report/tables/main.csv")
    assert dict(main_table.query("split == 'subset'").set_index("method")["posts"])["s3"] == 4


def test_score_errors_suggest_no_unavailable_option(capsys):
    for content in (b"label,prediction\nmild,1\n", b"id,label,prediction\n\x81\x8d,1,1\n"):
        Path("p.csv").write_bytes(content)
        assert main(["score", "p.csv"]) == 1
        assert re.fullmatch(
            r"p\.csv, (row|line) 2: (?!.*(--\w|data\.)).*\n", capsys.readouterr().err
        )


def test_compare_macro_f1_runs_t_test_over_seeds():
    tables = make_predictions([41, 50, 63]), make_predictions([60, 81, 75])

    def compute_f1_by_seed(table):
        runs = table.groupby("seed")
        return [f1_score(run["label"], run["prediction"], average="macro") for _, run in runs]

    expected = stats.ttest_ind(*map(compute_f1_by_seed, tables), equal_var=False).pvalue
    assert compare_macro_f1(*tables)["p"] == pytest.approx(expected)


def test_bleu_interval_pairs_posts_by_id():
    def make_sentences(generator, correct_count):
        """Return ten-word sentences that match fully or not at all, so BLEU equals accuracy."""
        table = pd.DataFrame({"id": range(400), "length": 10, "reference_length": 10})
        is_correct = table["id"] < correct_count
        matches = {f"matches_{order}": (11 - order) * is_correct for order in (1, 2, 3, 4)}
        return table.assign(**matches, writer=generator, method="m", split="test", seed=0)

    sentences = pd.concat([make_sentences("trained", 220), make_sentences("caption", 200)])
    table = report.build_bleu_differences_table(sentences.sample(frac=1, random_state=0))
    [(*_, baseline, difference, interval)] = table.to_numpy()
    half_width = 196 * (0.05 * 0.95 / 400) ** 0.5
    assert (baseline, difference) == ("caption", "5.0")
    assert json.loads(interval) == pytest.approx([5 - half_width, 5 + half_width], abs=0.3)


def test_probe_differences_compare_absolute_changes():
    def make_probes(method, flip_counts):
        """Return probes in which `flip_counts[seed]` probabilities flip between 0 and 1."""
        table = make_predictions(flip_counts, method)
        table = table.rename(columns={"label": "before", "prediction": "after"})
        return table.assign(probe="picture blank")

    probes = pd.concat([make_probes("a", [100, 120, 140]), make_probes("b", [80, 100, 120])])
    table = report.build_probe_differences_table(probes.sample(frac=1, random_state=0), "a")
    [(probe, baseline, difference, interval, p_value)] = table.to_numpy()
    # 60 posts differ, each in one of the three seeds.
    half_width = 196 * (1 / 3) * (0.15 * 0.85 / 400) ** 0.5
    assert (probe, baseline, difference) == ("picture blank", "b", "5.0")
    assert json.loads(interval) == pytest.approx([5 - half_width, 5 + half_width], abs=0.2)
    assert p_value == f"{stats.ttest_ind([25, 30, 35], [20, 25, 30], equal_var=False).pvalue:.3f}"
    assert report.build_probe_differences_table(probes, "not-probed").empty


def test_differences_table_avoids_negative_zero_and_zero_p_value():
    def compare_with_baseline(error_counts):
        runs = [make_predictions([40, 40, 40, 41], "a"), make_predictions(error_counts, "b")]
        [(_, _, *cells)] = report.build_differences_table(pd.concat(runs), "a").to_numpy()
        return cells

    assert compare_with_baseline([40, 40, 40, 40, 40, 40, 41])[0] == "0.0"  # Unrounded: -0.03.
    assert compare_with_baseline([200, 201, 202])[2] == "below 0.001"


def test_main_table_has_mean_and_sample_standard_deviation():
    runs = [make_predictions([40, 60, 80], "a_b"), make_predictions([200], "c")]
    table = report.build_main_table(pd.concat(runs))
    assert table[["seeds", "posts", "accuracy"]].to_numpy().tolist() == [
        [3, 400, "85.0 ± 5.0"],
        [1, 400, "50.0"],
    ]
    assert r"a\_b & 3 & 400 & 85.0 $\pm$ 5.0" in report.format_latex(table)


@pytest.mark.parametrize("directory", sorted(ROOT.glob("results/*/")), ids=lambda path: path.name)
@pytest.mark.slow
def test_published_tables_match_rebuilt_tables(directory):
    rebuilt_directory = shutil.copytree(
        directory, Path("copy"), ignore=shutil.ignore_patterns("tables")
    )
    rebuild_report(rebuilt_directory)
    published = {path.name: path.read_text() for path in directory.glob("tables/*.md")}
    rebuilt = {path.name: path.read_text() for path in rebuilt_directory.glob("tables/*.md")}
    assert published | {"paper.md": ""} == rebuilt | {"paper.md": ""}


@pytest.mark.slow
def test_report_adds_example_column_and_writes_pdf():
    copy_notebooks()
    path = Path("notebooks/07_report.ipynb")
    path.write_text(path.read_text().replace("# For example: ", ""))
    directory = shutil.copytree(ROOT / "results/met-meme", Path("copy"))
    publish.rebuild_report(directory)
    main_table = pd.read_csv(directory / "tables/main.csv", index_col=["split", "method"])
    predictions = pd.read_csv(directory / "predictions/text-only-seed0.csv").query(
        "split == 'test'"
    )
    expected = round(100 * predictions["prediction"].mean(), 1)
    assert main_table["says yes"]["test", "text-only"] == expected
    assert (directory / "figures/f1.pdf").read_bytes().startswith(b"%PDF")


@requires_shared_data
def test_score_reproduces_tang_2024_metrics(capsys):
    predictions_file = SHARED_DATA / "mmsd2_text/tang2024_test_predictions.csv"
    assert main(["score", str(predictions_file), "--json"]) == 0
    expected = {"accuracy": 86.43, "precision": 86.30, "recall": 87.00, "f1": 86.34}
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    ("content", "accuracy"),
    [
        ("\ufeffLabel;Prediction\r\nyes;TRUE\r\nno;1.0\r\n", 50),
        ("label,prediction\n1,1\n0,\n0,0\n1,1\n", 75),
        ("iteration,split,label,prediction\n0,test,1,0\n1,valid,1,0\n1,test,1,1\n", 100),
        ("split,label,prediction\n,1,0\ntest,1,1\n", 100),
        ("split,label,prediction,probability,text,text\nextra,,?,\ntest,1,1,high,a,b\n", 100),
    ],
)
def test_score_reads_csv_variants(content, accuracy, capsys):
    Path("p.csv").write_text(content, encoding="utf-8")
    assert main(["score", "p.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == accuracy


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,guess\n1,1\n", "p.csv has no prediction column"),
        ("label,prediction\n1,1\n1,0.7\n", "p.csv, row 3: unknown label '0.7'"),
        ("label,prediction\n,1\n", "p.csv, row 2: it has no label"),
        ("label,prediction\n", "only a header"),
    ],
)
def test_score_reports_invalid_input(content, message, capsys):
    Path("p.csv").write_text(content)
    assert main(["score", "p.csv"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("007,1,1", "no row for test post 8"),
        ("007,1,1\n8,1,1", "post 8 has another label"),
        ("007,1,1\n8,0,1\n8,0,0", "post 8 twice"),
    ],
)
def test_join_to_posts_rejects_mismatched_rows(rows, message):
    Path("p.csv").write_text(f"id,label,prediction\n{rows}\n")
    with pytest.raises(InputError, match=message):
        join_to_posts(Path("p.csv"), [Post("007", "test", "", 1, ""), Post("8", "test", "", 0, "")])


def test_join_to_posts_rejects_unknown_split():
    Path("p.csv").write_text("id,split,prediction\n8,eval,1\n")
    with pytest.raises(InputError, match="no split that this run scores"):
        join_to_posts(Path("p.csv"), [Post("8", "test", "", 0, "")])


def test_select_best_of_k_uses_first_k_candidates():
    table = pd.DataFrame({"split": "test", "id": "a", "sample": range(5), "score": [1, 3, 2, 0, 9]})
    assert [select_best_of_k(table, k)["sample"].item() for k in (1, 3, 5)] == [0, 1, 4]


def test_score_selects_highest_scoring_candidate(capsys):
    rows = [
        {"split": "test", "id": "a", "label": 1, "prediction": answer, "score": answer}
        for answer in (0, 1, 0)
    ]
    write_jsonl(Path("v-seed0-candidates.jsonl"), "candidates", rows)
    assert main(["score", "v-seed0-candidates.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == 100


def test_disagreements_select_largest_difference_per_method():
    def make_answers(*probabilities):
        table = pd.DataFrame({"split": "test", "id": list("abcde"), "label": 1})
        return table.assign(probability=probabilities, prediction=np.array(probabilities) > 0.5)

    cases = import_notebook_definitions("experiments/compare").select_disagreements(
        make_answers(0.6, 0.9, 0.9, 0.4, 0.1), make_answers(0.4, 0.1, 0.6, 0.6, 0.7), 1
    )
    assert list(cases["id"]) == ["b", "e"]
