"""Backward compatibility with the files, profiles and projects of earlier releases."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest

import s3msd
from s3msd.cli import main
from s3msd.config.loading import load_params, read_yaml
from s3msd.evaluation.prediction_files import read_predictions
from s3msd.pipeline.profiles import generate_pipeline
from s3msd.records import read_posts, read_responses
from s3msd.training_sets import read_examples
from s3msd.utils.errors import InputError
from support.factories import ROOT, rebuild_report

RUN_DIRECTORY = Path("runs/tiny")
RELEASED_PROFILES = """llava-16gb met-meme mmsd2-small more paper paper-metaphor paper-more
paper-pilot paper-qwen2 paper-qwen2.5 photos sarcnet sarcnet-sides sarcnet-unguarded scenes-all
scenes-losses tweets tweets-explained"""
RELEASED_STAGES = """check prepare evaluate_untrained first_bootstrap first_perturb first_train
first_evaluate bootstrap perturb train evaluate matched_train matched_evaluate verifier_train verify
explained_train explained_evaluate score_explanations hosted probe compare report export
try_your_own"""


@pytest.fixture(autouse=True)
def _stored_project(_change_to_tmp_path):
    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "profiles", "profiles", dirs_exist_ok=True)
    shutil.copy(ROOT / "dvc.yaml", ".")


def drop_v2_defaults(record):
    """Return `record` without the fields of format version 2 that have their default values."""
    v2_defaults = {"choices": [], "cut": [], "options": [], "labelled": True}
    return {
        key: drop_v2_defaults(value) if isinstance(value, dict) else value
        for key, value in record.items()
        if key not in v2_defaults or value != v2_defaults[key]
    }


def test_v1_export_reproduces_predictions():
    expected = read_predictions(RUN_DIRECTORY / "predictions/s3-seed0-iter1.jsonl")
    expected = expected.query("split == 'shift'")
    posts = pd.read_csv("data/mine/other.csv")
    image_paths = list("data/mine/" + posts["image"])
    actual = s3msd.load("models/tiny").predict(image_paths, list(posts.text))
    assert [(prediction.label, prediction.explanation) for prediction in actual] == list(
        zip(expected["prediction"], expected["explanation"], strict=True)
    )
    probabilities = [prediction.probability for prediction in actual]
    assert probabilities == pytest.approx(list(expected["probability"]), abs=1e-4)


def test_v1_adapter_without_prompt_matches_export():
    adapter = shutil.copytree("models/tiny", RUN_DIRECTORY / "s3/seed0/iter1/adapter")
    metadata = json.loads((RUN_DIRECTORY / "report/run.json").read_text())["runs"]["s3-seed0"]
    (adapter / "s3msd.json").write_text(json.dumps(metadata))
    post = "data/mine/images/40.png", "Hi"
    assert "prompt" not in metadata
    assert s3msd.load(adapter).predict(*post) == s3msd.load("models/tiny").predict(*post)


@pytest.mark.parametrize(
    ("read_records", "name"),
    [
        (read_posts, "data/evaluation.jsonl"),
        (read_responses, "untrained/responses-seed0.jsonl"),
        (read_examples, "s3/seed0/iter1/sets/examples.jsonl"),
    ],
)
def test_v1_records_load_all_fields(read_records, name):
    stored = [json.loads(line) for line in (RUN_DIRECTORY / name).read_text().splitlines()[1:]]
    records = read_records(RUN_DIRECTORY / name)
    actual = json.loads(json.dumps([asdict(record) for record in records]))
    assert [drop_v2_defaults(record) for record in actual] == stored != []
    assert len(set(records)) == len(stored)  # Hashable, so no tuple was loaded as a list.


def test_v1_report_reproduces_tables_and_score(capsys):
    names = ("scores.csv", "tables/main.csv", "tables/differences.csv")
    files = [RUN_DIRECTORY / "report" / name for name in names]
    expected = [path.read_text().replace("interval over posts", "interval") for path in files]
    rebuild_report(RUN_DIRECTORY / "report")
    assert [re.sub(r".*zero-shot-tuned.*\n", "", path.read_text()) for path in files] == expected
    assert main(["score", str(RUN_DIRECTORY / "report/predictions/s3-seed0.csv"), "--json"]) == 0
    row = pd.read_csv(files[0]).query("method == 's3' and iteration == 1 and split == 'test'")
    assert json.loads(capsys.readouterr().out)["f1"] == row["f1"].item()


def test_v1_profile_keeps_settings_and_default_image_size():
    stored = load_params("pipelines/mine/params.yaml")
    guard_config = stored.guards.model_copy(update={"fit_label": False})
    model_config = load_params(Path("params.yaml")).model
    expected = stored.model_copy(update={"model": model_config, "guards": guard_config})
    shutil.rmtree("pipelines")
    assert load_params(generate_pipeline("mine") / "params.yaml") == expected


def test_profile_with_custom_runs_drops_default_baselines():
    shutil.copy(ROOT / "params.yaml", ".")
    profile = "{seeds: [3], runs: {iterated: [{method: s3, seed: 3}]}}"
    Path("profiles/custom.yaml").write_text(profile)
    assert load_params(generate_pipeline("custom") / "params.yaml").runs.matched == []


def test_profile_with_custom_runs_drops_inherited_baselines():
    shutil.copy(ROOT / "params.yaml", ".")
    shutil.copytree(ROOT / "profiles", "profiles", dirs_exist_ok=True)
    template = "extends: sarcnet\nruns: {iterated: [{method: star}, {method: s3, seed: 1}]%s}"
    Path("profiles/custom.yaml").write_text(template % "")
    matched = load_params(generate_pipeline("custom") / "params.yaml").runs.matched
    assert [(run.method, run.seed) for run in matched] == [("label-only", 1)]

    Path("profiles/custom.yaml").write_text(template % ", matched: [{method: label-only, of: s3}]")
    with pytest.raises(InputError, match=r"add s3 with seed 0 to runs\.iterated"):
        generate_pipeline("custom")


def test_v1_params_has_all_dvc_keys():
    stored = read_yaml(Path("params.yaml"))
    for stage in read_yaml(Path("dvc.yaml"))["stages"].values():
        stage = stage.get("do", stage)
        keys = [key for entry in stage.get("params", []) for key in entry["${params_file}"] or []]
        for key in keys:
            group, _, name = key.partition(".")
            assert not name or "$" in name or name in stored[group], key
            assert group in stored


def test_released_profile_and_stage_names_exist():
    shutil.copy(ROOT / "params.yaml", ".")
    for name in RELEASED_PROFILES.split():
        assert load_params(generate_pipeline(name) / "params.yaml").name == name
    assert set(RELEASED_STAGES.split()) <= read_yaml(Path("dvc.yaml"))["stages"].keys()


def test_project_lib_overrides_upgraded_package():
    Path(".dvc").mkdir()
    Path("lib/s3msd").mkdir(parents=True)
    Path("lib/s3msd/__init__.py").touch()
    Path("lib/s3msd/notebook.py").write_text("def begin(params_file): return params_file, 'old'")
    Path("lib/s3msd/sets.py").write_text("RELEASE = 'old'")
    script = """
from s3msd.losses import focusing_loss
from s3msd.notebook import begin
from s3msd.perturb import add_noise
result = begin("params.yaml")
from s3msd.sets import RELEASE
print(*result, RELEASE)
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd="runs", capture_output=True, text=True)
    assert result.stdout == "params.yaml old old\n", result.stderr

    Path("lib/s3msd/tasks.py").write_text("import sys; print('old', *sys.argv[1:])")
    command = [sys.executable, "-m", "s3msd.tasks", "repro", "mine"]
    assert subprocess.check_output(command, text=True) == "old repro mine\n"
