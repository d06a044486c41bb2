"""`make sweep`, and `dvc exp`."""

import json
import re
import shutil
from pathlib import Path

import dvc.api
import pytest

from s3msd.config.loading import load_params
from s3msd.pipeline.profiles import generate_pipeline
from s3msd.pipeline.sweep import generate_point_pipeline, parse_grid
from s3msd.utils.errors import InputError
from support.factories import ROOT
from support.project import TASKS
from support.servers import EmptyHubHandler, run_server

COMMIT_COMMAND = ("git", "-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "Set up")


def test_parse_grid_parses_yaml_values():
    assert parse_grid(" train.learning_rate=5e-4, 1e-3  guards.filters=[],[finished] ") == [
        {"train.learning_rate": learning_rate, "guards.filters": filters}
        for learning_rate in (0.0005, 0.001)
        for filters in ([], ["finished"])
    ]


@pytest.mark.parametrize("settings", ["", "5e-4", "a=", "a=[1", "a=1 a=2", "a = 1"])
def test_parse_grid_error_shows_example(settings):
    with pytest.raises(InputError, match='such as SET="'):
        parse_grid(settings)


@pytest.mark.parametrize("profile", [None, "tweets"])
def test_sweep_points_have_separate_pipelines_without_test_split(profile):
    shutil.copytree(ROOT / "profiles", "profiles")
    for name in ("params.yaml", "dvc.yaml"):
        shutil.copy(ROOT / name, name)
    base_pipeline = generate_pipeline(profile)
    points = parse_grid("iterations=1,4 train.beta=2")
    configs = [
        load_params(generate_point_pipeline(point, base_pipeline) / "params.yaml")
        for point in points
    ]
    assert [
        (len(config.iterations), config.train.beta, config.evaluate.splits) for config in configs
    ] == [(iteration_count, 2, ["valid"]) for iteration_count in (1, 4)]
    assert {config.data.path for config in configs} == {f"data/{profile or 'scenes'}"}
    assert len({config.name for config in configs}) == 2
    with pytest.raises(InputError, match="did you mean learning_rate"):
        generate_point_pipeline({"train.learning_rat": 1e-3}, base_pipeline)


@pytest.mark.slow
def test_sweep_prints_validation_scores(project):
    Path(project.root / "profiles/mine.yaml").write_text("train: {epochs: 1}")
    output = project.run(*TASKS, "sweep", "mine", "--set", "train.learning_rate=1e-2")
    assert re.search(r"\| train\.learning_rate +\| s3 +\| run +\|\n", output)
    learning_rate, f1, name = output.strip().splitlines()[-1].replace("|", " ").split()
    metadata = json.loads((project.root / "runs" / name / "report/run.json").read_text())
    assert float(learning_rate) == metadata["params"]["train"]["learning_rate"] == 0.01
    scores = json.loads((project.root / "runs" / name / "metrics/s3/seed0/iter1.json").read_text())
    assert (list(scores), f"{scores['valid']['f1']:.1f}") == (["valid"], f1)


@pytest.mark.slow
def test_dvc_exp_finds_data_and_rejects_unread_setting(project):
    (project.root / "profiles/mine.yaml").write_text("{}")
    script = "from s3msd.pipeline.profiles import generate_pipeline; generate_pipeline('mine')"
    project.run("python", "-c", script)
    project.run("git", "add", "--all")
    project.run(*COMMIT_COMMAND)
    command = ("dvc", "exp", "run", "pipelines/mine/dvc.yaml:prepare")
    # `--temp` is how the queue runs an experiment, without the queue's background workers.
    project.run(
        *command, "--temp", "--name=few", "-S", "pipelines/mine/params.yaml:data.train_posts=6"
    )
    assert "make sweep PROFILE=mine" in project.run(
        *command, "-S", "data.train_posts=8", expect_failure=True
    )
    assert project.run("dvc", "exp", "list", "--name-only").split()[-1:] == ["few"]
    posts = dvc.api.read("runs/mine/data/train.jsonl", str(project.root), rev="few")
    assert len(posts.splitlines()) == 1 + 6


@pytest.mark.slow
def test_dvc_studio_is_offline_by_default(project):
    project.run("git", "add", "--all")
    project.run(*COMMIT_COMMAND)
    with run_server(EmptyHubHandler) as studio:
        studio_config = {
            "token": "not-a-real-token",
            "url": studio.url,
            "repo_url": f"{studio.url}/r.git",
        }
        for key, value in studio_config.items():
            project.run("dvc", "config", "--local", f"studio.{key}", value)
        # Training in this process sets DVC_STUDIO_OFFLINE.
        command = ("env", "-u", "DVC_STUDIO_OFFLINE", "NO_PROXY=127.0.0.1")
        command += ("dvc", "exp", "run", "fingerprint")
        project.run(*command, "-S", "train.beta=2")
        assert studio.request_log == []
        project.run("dvc", "config", "--local", "studio.offline", "false")
        project.run(*command, "-S", "train.beta=3")
        assert studio.request_log
