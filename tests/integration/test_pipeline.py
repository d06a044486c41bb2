"""The real `dvc repro`, through every notebook, on a tiny random-weight model."""

import io
import json
import re
import shutil
import sys
import time

import pandas as pd
import psutil
import pytest

from s3msd.records import read_responses
from support import tiny_models
from support.factories import ROOT, build_two_process_launcher
from support.project import FINAL_STAGES, TASKS, Project, parse_stage_names

pytestmark = pytest.mark.slow


def test_repro_trains_all_losses_and_predicts_all_posts(finished_project, project):
    losses = pd.read_csv(finished_project.root / "runs/tiny/s3/seed0/iter1/losses.csv")
    assert losses[["self_training", "calibration", "focusing"]].notna().any().all()
    table = pd.read_csv(io.StringIO(finished_project.read_predictions_csv()))
    assert list(table) == ["iteration", "split", "id", "label", "prediction", "probability"]
    split_sizes = {"valid": 8, "test": 8, "shift": 4}
    assert table.groupby(["iteration", "split"])["id"].nunique().to_dict() == {
        (iteration, split): size for iteration in (0, 1) for split, size in split_sizes.items()
    }
    assert (table["prediction"] == (table["probability"] > 0.5)).all()
    assert "test.f1" in project.run("dvc", "metrics", "show")
    assert "index.html" in project.run("dvc", "plots", "show")


def test_repro_logs_progress_and_keeps_notebooks_clean(finished_project):
    assert re.search(r"Training: 100%.*, loss \d", finished_project.output)
    assert "== Train: s3, seed 0, iteration 1\n" in finished_project.output
    assert not re.search(
        "WARNING|ERROR|Traceback|Warning:|leaked|Task was destroyed", finished_project.output
    )
    assert max(len(line) for line in finished_project.output.splitlines() if line[:2] == "> ") < 90
    last_stage_output = finished_project.output.rpartition("Running stage")[2]
    assert re.search(r"Macro-F1 +valid +test +shift\ns3 +\d", last_stage_output)
    printed_paths = re.findall(r"(?:Report|Posts|Model): +([^,\s]+)", last_stage_output)
    assert printed_paths
    for path in printed_paths:
        assert (finished_project.root / path).exists()
    curve = finished_project.root / "live/tiny/s3-seed0-iter1/plots/metrics/loss.tsv"
    losses = pd.read_csv(finished_project.root / "runs/tiny/s3/seed0/iter1/losses.csv")
    assert list(pd.read_csv(curve, sep="\t")["loss"]) == pytest.approx(losses["loss"], 1e-4)
    counts = re.search(r'Correct: (\d+) "no" and (\d+).*\n.*hint, (\d+)', finished_project.output)
    negative_count, positive_count, hinted_count = map(int, counts.groups())
    responses = read_responses(finished_project.root / "runs/tiny/untrained/responses-seed0.jsonl")
    assert hinted_count == sum(response.sample == 2 for response in responses)
    assert hinted_count == 24 - negative_count - positive_count
    assert "Warning for s3, seed 0: It" in finished_project.output
    for path in (finished_project.root / "runs/tiny/notebooks").iterdir():
        cells = json.loads(path.read_text())["cells"]
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        assert [output for output in outputs if output.get("name") == "stderr"] == [], path.name
        assert "<b>pet" not in path.read_text()
        assert str(finished_project.root) not in path.read_text()


def test_killed_profile_resumes_to_same_predictions(project, finished_project):
    shutil.rmtree(project.root / ".cache")
    (project.root / "profiles/resumed.yaml").write_text("{}")
    run_directory = project.root / "runs/resumed"
    cache_directory = project.root / ".cache"

    def run_and_kill_when(condition, kill_children):
        with (project.root / "killed.log").open("w") as log:
            dvc = project.start(*TASKS, "repro", "resumed", output=log)
        while not condition():
            assert dvc.poll() is None, (project.root / "killed.log").read_text()
            time.sleep(0.01)
        children = project.list_processes()
        for process in children if kill_children else [dvc]:
            process.kill()
        dvc.wait()
        while any(map(is_alive, children)):
            time.sleep(0.1)

    def list_cached_responses():
        paths = cache_directory.glob("responses/*/[!.]*")
        return [path for path in paths if '"sample": 1' in path.read_text()]

    # Kill only DVC. Its stage must detect that and exit without writing outputs.
    run_and_kill_when(
        lambda: (run_directory / "metrics/untrained.json").exists() and list_cached_responses(),
        kill_children=False,
    )
    assert not (run_directory / "untrained/responses-seed0.jsonl").exists()
    modified_times = {path: path.stat().st_mtime_ns for path in list_cached_responses()}
    assert 0 < len(modified_times) < 24

    run_and_kill_when(
        lambda: any(cache_directory.glob("training/*/*/complete-checkpoint-*")), kill_children=True
    )
    assert modified_times == {path: path.stat().st_mtime_ns for path in modified_times}
    assert not (run_directory / "s3/seed0/iter1/adapter").exists()

    assert "Resuming from step" in project.run(*TASKS, "repro", "resumed")
    assert project.read_predictions_csv("resumed") == finished_project.read_predictions_csv()
    assert project.repro() == []
    assert parse_stage_names(project.run(*TASKS, "repro", "resumed")) == []


def test_train_stage_reports_sigterm_sigkill_and_divergence(project):
    project.edit(train={"epochs": 1000}, compute={"checkpoint_steps": 100_000})

    def start_training():
        dvc, output = project.start_training()
        return dvc, project.list_processes(), output

    dvc, children, _ = start_training()
    for process in children:
        process.terminate()  # As Slurm does at the time limit.
    dvc.communicate()
    [checkpoint] = (project.root / ".cache/training").glob("*/*/complete-checkpoint-*")

    dvc, children, output = start_training()
    assert f"Resuming from step {int(checkpoint.name.rpartition('-')[2])}." in output
    max(children, key=lambda process: process.create_time()).kill()  # As the OOM killer does.
    assert "If memory ran out" in dvc.communicate()[0]
    assert dvc.returncode

    project.edit(methods={"s3": {"losses": {"self_training": 1e39}}})
    output = project.run(
        "dvc", "repro", "--single-item", "first_train@run0-iteration0", expect_failure=True
    )
    assert re.search(r"Training stopped at step \d+: \w+ is (inf|nan)", output)
    assert not (project.root / "runs/tiny/s3/seed0/iter1/adapter").exists()


def test_fetch_prepares_posts_and_missing_model_fails_early(project):
    shutil.rmtree(project.root / "runs")
    project.run(*TASKS, "fetch", "--detect")
    assert (project.root / "runs/tiny/data/train.jsonl").exists()
    assert not (project.root / "runs/tiny/untrained").exists()

    project.edit(focus={"detector": "local", "local_model": "nobody/never-fetched"})
    output = project.run(
        "dvc", "repro", expect_failure=True
    )  # The project runs with HF_HUB_OFFLINE=1.
    assert re.search(
        r"\n\n'nobody/never-fetched' is not a directory.*`make fetch`.*\n\nERROR", output
    )
    assert parse_stage_names(output) == []


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
def test_distributed_stages_match_single_process_responses(project, finished_project):
    project.edit(compute={"launcher": build_two_process_launcher()})
    shutil.rmtree(project.root / ".cache")
    stages = ["first_bootstrap@0", "first_train@run0-iteration0", "first_evaluate@run0-iteration0"]
    project.repro("--force", "--single-item", *stages)
    responses_file = "runs/tiny/untrained/responses-seed0.jsonl"
    actual = pd.read_json(project.root / responses_file, lines=True)
    expected = pd.read_json(finished_project.root / responses_file, lines=True)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    run_directory = project.root / "runs/tiny"
    metadata = json.loads((run_directory / "s3/seed0/iter1/adapter/s3msd.json").read_text())
    assert metadata["hardware"]["processes"] == 2
    predictions = pd.read_json(run_directory / "predictions/s3-seed0-iter1.jsonl", lines=True)
    assert len(predictions) == 1 + 20


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
def test_distributed_baselines_match_single_process(project, tmp_path):
    encoder = {"encoder": tiny_models.build_clip_encoder("clip", tmp_path / "encoder")}
    methods = {
        "multi-view": encoder | {"classifier": {"layers": 1, "width": 64}},
        "retrieval": encoder,
        "caption-only": {"description": {"max_tokens": 4}},
    }
    project.edit(
        methods=methods,
        runs={"matched": [{"method": method, "seed": 0, "of": "s3"} for method in methods]},
        train={"lora_dropout": 0},  # Each rank would sample its own dropout masks.
    )

    def run_baselines(launcher):
        project.edit(compute={"launcher": launcher})
        shutil.rmtree(project.root / ".cache")
        project.run_in_process(only="matched_")
        directory = project.root / "runs/tiny/predictions"
        files = (directory / f"{method}-seed0-iter1.jsonl" for method in methods)
        return pd.concat(pd.read_json(file, lines=True) for file in files)

    expected = run_baselines(None)
    actual = run_baselines(build_two_process_launcher())
    assert expected["probability"].count() == 3 * 20
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    metadata_path = project.root / "runs/tiny/retrieval/seed0/iter1/adapter/s3msd.json"
    assert json.loads(metadata_path.read_text())["hardware"]["processes"] == 2


def test_slurm_seed_clones_merge_into_one_report(finished_project, tiny_model, tmp_path):
    project = Project.create(tmp_path / "home", tiny_model())
    runs = [{"method": "s3", "seed": seed} for seed in (0, 1)]
    (project.root / "profiles/two.yaml").write_text(
        json.dumps({"seeds": [0, 1], "runs": {"iterated": runs}})
    )
    project.run("dvc", "remote", "add", "--local", "--default", "shared", str(tmp_path / "remote"))
    project.commit()
    for seed, method in enumerate(["", "s3"]):
        job = ("bash", "slurm/seed.sbatch", "two", method)
        project.run("env", f"SLURM_ARRAY_TASK_ID={seed}", *job)
        seed_directories = tmp_path.glob(f"home-seed{seed}*/runs/two/s3/*")
        assert [path.name for path in seed_directories] == [f"seed{seed}"]
    executed_stages = parse_stage_names(project.run("bash", "slurm/report.sbatch", "two"))
    assert executed_stages == sorted(["check", "prepare", *FINAL_STAGES])
    assert project.read_predictions_csv("two") == finished_project.read_predictions_csv()
    table = pd.read_csv(project.root / "runs/two/report/tables/main.csv")
    assert set(table.loc[table["method"] == "s3", "seeds"]) == {2}

    # Without a remote, the clones can publish in turn.
    first_clone, second_clone = (
        Project(tmp_path / name) for name in ("home-seed0", "home-seed1-s3")
    )
    first_clone.run(*TASKS, "publish", "two", "--seed", "0")
    (first_clone.root / "results").rename(second_clone.root / "results")
    second_clone.run(*TASKS, "publish", "two", "--seed", "1")
    assert pd.read_csv(second_clone.root / "results/two/tables/main.csv").equals(table)


def test_publish_method_omits_unselected_runs(project):
    project.edit(runs={"matched": [{"method": "label-only", "seed": 0, "of": "s3"}]})
    for task in ("repro", "publish"):
        project.run(*TASKS, task, "--method", "label-only")
    table = pd.read_csv(project.root / "results/tiny/tables/main.csv")
    assert set(table["method"]) == {"label-only", "text-only", "zero-shot", "zero-shot-tuned"}


def test_repro_prints_scores_and_dry_run_lists_stale_stages(project):
    output = project.run(*TASKS, "repro")
    assert output.splitlines()[-1].startswith("Try it: s3msd predict models/tiny ")
    assert output.count("Macro-F1  ") == 1
    assert not any(hint in output for hint in ("git add", "dvc push"))
    assert "Up to 0 stages" in project.run(*TASKS, "repro", "--dry")

    project.edit(train={"learning_rate": 0.001})
    state_files = [project.root / "dvc.lock", project.root / "runs/tiny/sources/02_bootstrap.json"]
    expected = [path.read_text() for path in state_files]
    output = project.run(*TASKS, "repro", "--dry")
    assert "  04_train.ipynb method=s3 seed=0 iteration=1\n" in output
    assert "  08_export.ipynb\n" in output
    assert "02_bootstrap" not in output

    project.replace("lib/s3msd/bootstrap.py", '"Rationalizing"', '"Again"')
    assert "02_bootstrap" in project.run(*TASKS, "repro", "--dry")
    assert "skipping `publish`" in project.run(*TASKS, "publish", "--dry")
    assert [path.read_text() for path in state_files] == expected


def test_dry_run_lists_missing_inputs_without_download(tmp_path, chat_server):
    project = Project.create(tmp_path / "project", {})
    shutil.copy(ROOT / "params.yaml", project.root)
    hub_environment = (
        "env",
        "HF_HUB_OFFLINE=0",
        f"HF_ENDPOINT={chat_server.url}",
        f"HF_HOME={tmp_path}",
    )
    output = project.run(
        *hub_environment, *TASKS, "repro", "paper", "--method", "s3", "--dry", expect_failure=True
    )
    assert output.count("04_train.ipynb method=s3 ") == output.count("04_train") == 5 * 3
    assert "https://github.com/TangBinghao/naacl2024" in output
    for name in ("coderchen01/MMSD2.0", "llava-hf/llava-1.5-7b-hf", "clip-vit-base-patch32"):
        assert f"{name}' is not a directory, and has not been downloaded" in output


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
