"""Publishing to `results/`. The fixture runs are a published report, split by method."""

import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from s3msd.config.pipeline import PipelineConfig
from s3msd.pipeline import publish
from s3msd.pipeline.profiles import merge_configs
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_json, write_json
from support.factories import ROOT, build_config, copy_notebooks

FULL_REPORT = ROOT / "results/met-meme"
OUTPUT_DIRECTORY = Path("results/joined")
METADATA = read_json(FULL_REPORT / "run.json")


@pytest.fixture(autouse=True)
def _notebooks(_change_to_tmp_path):
    copy_notebooks()


def publish_run(method, models=(), precision="float32", **overrides):
    report = Path(f"report-{method}")
    shutil.copytree(FULL_REPORT / "findings", report / "findings")
    (report / "predictions").mkdir()
    for name in ("zero-shot", "text-only", method):
        shutil.copy(FULL_REPORT / f"predictions/{name}-seed0.csv", report / "predictions")
    runs = {f"{method}-seed0": {"hardware": {"precision": precision}}}
    details = {"models": dict(models), "precisions": {f"{method}-seed0": [precision]}}
    write_json(report / "run.json", METADATA | details | {"runs": runs})
    params = PipelineConfig.model_validate(merge_configs(METADATA["params"], overrides))
    publish.add_to_results(report, OUTPUT_DIRECTORY, params)


def read_text_files(directory):
    files = (path for path in directory.rglob("*.*") if path.parent.name != "figures")
    return {str(path.relative_to(directory)): path.read_text() for path in files}


@pytest.mark.slow
def test_add_to_results_matches_full_report_and_records_commits(monkeypatch):
    for method in ("label-only", "star"):
        revision = {"commit": f"commit of {method}", "code_edited_since_commit": method == "star"}
        monkeypatch.setattr(publish, "_get_git_revision", lambda _, revision=revision: revision)
        publish_run(method, compute={"micro_batch": len(method)})
    expected = shutil.copytree(FULL_REPORT, Path("expected"))
    publish.rebuild_report(expected)
    assert read_text_files(OUTPUT_DIRECTORY) | {"run.json": ""} == read_text_files(expected) | {
        "run.json": ""
    }
    assert "computed in" not in read_text_files(OUTPUT_DIRECTORY)["tables/main.md"]
    assert len(list(OUTPUT_DIRECTORY.glob("figures/*.png"))) == 3
    runs = read_json(OUTPUT_DIRECTORY / "run.json")["runs"]
    assert {
        name: (run["commit"], run["code_edited_since_commit"]) for name, run in runs.items()
    } == {
        "label-only-seed0": ("commit of label-only", False),
        "star-seed0": ("commit of star", True),
    }


@pytest.mark.slow
def test_add_to_results_labels_mixed_precisions():
    publish_run("label-only", precision="float32")
    publish_run("star", precision="bfloat16")
    main, differences = (
        pd.read_csv(OUTPUT_DIRECTORY / f"tables/{name}.csv") for name in ("main", "differences")
    )
    precisions = dict(zip(main["method"], main["computed in"], strict=True))
    assert (precisions["star"], precisions["label-only"]) == ("bfloat16", "float32")
    against = differences.loc[differences["against"] == "label-only", "computed in"]
    assert set(against) == {"bfloat16 against float32"}


@pytest.mark.parametrize(
    ("overrides", "expected_key"),
    [
        ({"train": {"epochs": 7}}, "`train`"),
        ({"methods": {"label-only": {"learning_rate": 0.5}}}, "`methods.label-only`"),
        ({"models": {"base": "newer"}}, "`base revision`"),
    ],
)
def test_add_to_results_rejects_different_settings(overrides, expected_key):
    shutil.copytree(FULL_REPORT, OUTPUT_DIRECTORY)
    write_json(OUTPUT_DIRECTORY / "run.json", METADATA | {"models": {"base": "older"}})
    before = read_text_files(OUTPUT_DIRECTORY)
    with pytest.raises(InputError, match=expected_key):
        publish_run("star", **overrides)
    assert read_text_files(OUTPUT_DIRECTORY) == before


def test_add_to_results_rejects_different_posts():
    publish_run("label-only")
    file = OUTPUT_DIRECTORY / "predictions/zero-shot-seed0.csv"
    pd.read_csv(file)[1:].to_csv(file, index=False)
    with pytest.raises(InputError, match="another `data`"):
        publish_run("star")


@pytest.mark.slow
def test_replace_results_removes_old_runs_and_keeps_user_files():
    report = shutil.copytree(FULL_REPORT, Path("report"))
    (report / "predictions/label-only-seed0.csv").unlink()
    shutil.copytree(FULL_REPORT, OUTPUT_DIRECTORY)
    user_files = ["meanings.csv", "tables/notes.md", "figures/mine.png", "predictions/my-seeds.csv"]
    for name in user_files:
        (OUTPUT_DIRECTORY / name).write_text("mine")
    publish.replace_results(report, OUTPUT_DIRECTORY, build_config())
    assert [(OUTPUT_DIRECTORY / name).read_text() for name in user_files] == ["mine"] * 4
    assert not (OUTPUT_DIRECTORY / "predictions/label-only-seed0.csv").exists()
    assert "label-only" not in (OUTPUT_DIRECTORY / "tables/main.md").read_text()


@pytest.mark.slow
def test_add_to_results_redacts_paths_and_urls(tmp_path):
    hosted = {"name": "far", "url": "https://me:secret@private.example/v1", "model": "m"}
    publish_run(
        "star",
        data={
            "path": f"{tmp_path}/data/mine",
            "avoid": ["/private/a.csv", "~/private/b", "../private/c"],
        },
        focus={"cloud_endpoint": "private.example"},
        compute={"launcher": "torchrun --master-addr private.example"},
        runs={"hosted": [hosted | {"key_variable": None}]},
    )
    text = (OUTPUT_DIRECTORY / "run.json").read_text()
    assert "private" not in text and str(tmp_path) not in text
    data = PipelineConfig.model_validate(read_json(OUTPUT_DIRECTORY / "run.json")["params"]).data
    assert (data.path, data.avoid) == ("data/mine", ["a.csv", "b", "c"])


def test_filter_runs_selects_by_seed_and_method():
    rows = [{"method": method, "seed": seed} for method in ("s3", "star") for seed in (0, 1)]
    params = build_config(seeds=[0, 1], runs={"iterated": rows, "probed": rows[:1]})

    def select_runs(seed, method):
        runs = params.filter_runs(seed, method).runs
        return [(run.method, run.seed) for run in runs.iterated], len(runs.probed)

    assert select_runs(0, None) == ([("s3", 0), ("star", 0)], 1)
    assert select_runs(None, "star") == ([("star", 0), ("star", 1)], 0)
    assert select_runs(1, "s3") == ([("s3", 1)], 0)
    with pytest.raises(InputError, match="The runs are: s3 seed 0, s3 seed 1, star seed 0"):
        params.filter_runs(2, "s3")


def test_git_revision_reports_edited_or_untracked_custom_code():
    def commit_all():
        for command in ("init", "add --all", "-c user.name=test -c user.email=test commit -m x"):
            subprocess.run(["git", *command.split()], capture_output=True, check=True)

    def is_edited():
        params = build_config(methods={"s3": {"code": "lib/mine.py"}})
        return publish._get_git_revision(params)["code_edited_since_commit"]

    Path("lib").mkdir()
    Path("lib/mine.py").write_text("import helper")
    commit_all()
    assert not is_edited()
    Path("helper.py").write_text("FACTOR = 1")
    assert is_edited()
    commit_all()
    assert not is_edited()
    Path("helper.py").write_text("FACTOR = 50")
    assert is_edited()
