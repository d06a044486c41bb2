"""`dvc repro` reruns a stage if and only if its outputs could change."""

import json
import shutil
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest

from s3msd.config.loading import load_params
from support.factories import ROOT, write_image
from support.project import FINAL_STAGES, TASKS, Project, parse_stage_names

pytestmark = pytest.mark.slow


def test_cosmetic_edits_rerun_only_report(project):
    for path in project.root.glob("notebooks/**/*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        notebook.metadata["language_info"] = {"name": "python", "version": "3.99"}
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.source = f"# A comment.\n{cell.source}"
            cell.execution_count = 7
            cell.source += "\nprint(1)" if "display" in cell.metadata.get("tags", []) else ""
            cell.outputs = [nbformat.v4.new_output("stream", text="An output.")]
        notebook.cells.insert(1, nbformat.v4.new_markdown_cell("Some prose."))
        nbformat.write(notebook, path)
    for path in project.root.glob("lib/s3msd/**/*.py"):
        path.write_text(path.read_text().replace('"""', '"""Edited. ', 1) + "# A comment.\n")
    visualization = "lib/s3msd/evaluation/visualization.py"
    project.replace(visualization, "THUMBNAIL_SIZE = 150", "THUMBNAIL_SIZE = 90")
    assert project.repro() == ["report"]  # It saves figures with that module's theme.


def test_interactive_run_does_not_affect_pipeline(project):
    def read_outputs():
        files = [*project.root.glob("runs/**/*"), *project.root.glob("models/**/*")]
        return {path: path.read_bytes() for path in files if path.is_file()}

    before = read_outputs()
    project.replace("notebooks/06_gather.ipynb", "method = None", "method = 'absent'")
    project.replace("notebooks/09_try_your_own.ipynb", r"picture = \"\"", "picture = 'absent.png'")
    project.replace("notebooks/03_perturb.ipynb", "iteration = 2", "iteration = 1")
    project.run("jupyter", "execute", "--inplace", "notebooks/03_perturb.ipynb")
    assert (project.root / "scratch/runs/tiny/s3/seed0/iter1/sets/examples.jsonl").exists()
    assert read_outputs() == before
    assert project.repro() == []

    project.repro("--force", "--single-item", "gather", "report", "try_your_own")
    table_path = project.root / "runs/tiny/report/tables/main.csv"
    assert table_path.read_bytes() == before[table_path]


def test_metric_edit_updates_model_card_without_training(project):
    with (project.root / "lib/s3msd/evaluation/metrics.py").open("a") as file:
        file.write("_original = compute_grouped_metrics\n")
        file.write("def compute_grouped_metrics(*args, **kwargs):\n")
        file.write("    return _original(*args, **kwargs).assign(accuracy=12.3)\n")
    executed_stages = project.repro("export")
    assert "| 12.3 " in (project.root / "models/tiny/README.md").read_text()
    assert not [stage for stage in executed_stages if "train@" in stage or "bootstrap" in stage]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("params.yaml", "learning_rate: 0.002", "learning_rate: 0.004", "train.learning_rate in"),
        ("lib/s3msd/losses.py", "(clean - noisy)", "(noisy - clean)", "lib/s3msd/losses.py"),
    ],
)
def test_edit_during_training_fails_stage(project, file, old, new, message):
    def read_dvc_state():
        files = [project.root / "dvc.lock", *project.root.glob(".dvc/cache/runs/*/*/*")]
        return {path: path.read_text() for path in files}

    project.edit(train={"epochs": 6})
    before = read_dvc_state()
    dvc, _ = project.start_training()
    project.replace(file, old, new)
    output = dvc.communicate()[0]
    assert dvc.returncode
    assert message in output
    assert "changed while the pipeline was running" in output
    assert read_dvc_state() == before


def test_table_changes_rerun_prepare(project):
    data_directory = project.root / "data/mine"
    prepared_directory = project.root / "runs/tiny/data"
    (data_directory / "other.csv").rename(data_directory / "later.txt")
    (data_directory / "posts.csv").rename(data_directory / "train.csv")
    avoided = project.root / "data/avoided.csv"
    avoided.write_text("image,text,label,split\nmine/images/43.png,a,1,test\n")
    project.edit(data={"path": "data/mine", "shift": None, "avoid": ["data/avoided.csv"]})
    project.repro("prepare")

    pd.read_csv(data_directory / "later.txt")[:2].to_csv(data_directory / "test.csv", index=False)
    assert project.repro("prepare") == ["prepare"]
    assert "images/40.png" in (prepared_directory / "evaluation.jsonl").read_text()

    train_rows = (prepared_directory / "train.jsonl").read_text().splitlines()
    train_id = json.loads(train_rows[1])["id"]
    avoided.write_text(avoided.read_text().replace("images/43.png", train_id))
    assert project.repro("prepare") == ["prepare"]
    assert train_id in (prepared_directory / "overlap.csv").read_text()


def test_unpacked_archive_is_up_to_date_and_tracks_data(finished_project):
    archive = shutil.make_archive("project", "zip", finished_project.root)
    shutil.unpack_archive(archive, "elsewhere")
    project = Project(Path("elsewhere").resolve())
    shutil.rmtree(project.root / ".git")
    output = project.run(*TASKS, "repro")
    assert "running `git init`" in output
    assert parse_stage_names(output) == []
    assert [path for path in finished_project.root.rglob("*") if path.is_symlink()] == []

    write_image(project.root / "data/mine/images/3.png", seed=99)
    assert project.repro("prepare") == ["prepare"]


def test_make_reports_moved_venv_and_missing_symlink_support(tmp_path):
    project = Project(tmp_path)
    shutil.copy(ROOT / "Makefile", ".")
    project.run(sys.executable, "-m", "venv", "--without-pip", "before")
    project.run("make", "in-place", "VENV=before")
    Path("before").rename("after")
    assert "Delete it" in project.run("make", "in-place", "VENV=after", expect_failure=True)

    Path("data").mkdir()
    Path("my sets/memes").mkdir(parents=True)
    project.run("make", "links", "DATASETS=my sets")
    assert {path.name: path.resolve() for path in Path("data").iterdir()} == {
        "memes": tmp_path / "my sets/memes"
    }
    assert "sets is not a directory" in project.run(
        "make", "links", "DATASETS=sets", expect_failure=True
    )
    Path("sets/tweets").mkdir(parents=True)
    Path("ln").write_text("#!/bin/sh\nexit 1\n")
    Path("ln").chmod(0o755)
    output = project.run("make", "links", "DATASETS=sets", f"PATH={tmp_path}:/usr/bin:/bin")
    assert "copy it to data/tweets" in output


def test_new_iteration_runs_only_new_stages(project, finished_project):
    project.edit(later_iterations=[{"k": 2, "prev": 1}])
    new_stages = [
        f"{stage}@run0-iteration0" for stage in ("bootstrap", "perturb", "train", "evaluate")
    ]
    assert project.repro() == sorted(
        ["check", "first_evaluate@run0-iteration0", *new_stages, *FINAL_STAGES]
    )
    previous = set(finished_project.read_predictions_csv().splitlines())
    current = set(project.read_predictions_csv().splitlines())
    # Only the last iteration is evaluated on the test and shift splits.
    assert {row[:6] for row in previous - current} == {"1,test", "1,shif"}
    assert len(pd.read_csv(project.root / "runs/tiny/s3/seed0/iter2/losses.csv")) > 0


def test_first_bootstrap_reruns_for_new_seed_only(project):
    pairs = (("s3", 0), ("star", 0), ("s3", 1))
    runs = [{"method": method, "seed": seed} for method, seed in pairs]
    project.edit(seeds=[0, 1], runs={"iterated": runs})
    new_stages = [f"first_perturb@run{run}-iteration0" for run in (1, 2)]
    executed_stages = project.repro("first_evaluate@run0-iteration0", *new_stages)
    assert executed_stages == ["check", "first_bootstrap@1", *new_stages]


def test_learning_rate_edit_skips_first_bootstrap(project, finished_project):
    project.edit(train={"learning_rate": 3e-5})
    assert "out of date" in project.run(*TASKS, "publish", expect_failure=True)
    new_stages = ["first_evaluate@run0-iteration0", "first_train@run0-iteration0"]
    assert project.repro() == sorted(["check", *new_stages, *FINAL_STAGES])
    assert project.read_predictions_csv() != finished_project.read_predictions_csv()
    project.run(*TASKS, "publish")
    published = project.root / "results/tiny/predictions/s3-seed0.csv"
    assert published.read_text() == project.read_predictions_csv()
    assert "Wrote runs/tiny/story/" in project.run(*TASKS, "story")  # The data is private.
    assert not (project.root / "story").exists()
    shared_files = [*project.root.glob("models/tiny/*"), *project.root.glob("results/tiny/*.json")]
    base_path = load_params(project.root / "params.yaml").model.name
    assert [path.name for path in shared_files if base_path.encode() in path.read_bytes()] == []


def test_export_preserves_edited_card_and_user_files(project):
    model_directory = project.root / "models/tiny"
    for name in ("README.md", "LICENSE"):
        (model_directory / name).write_text("Mine.")
    project.edit(task="irony")
    assert "export" in project.repro("export")
    assert [(model_directory / name).read_text() for name in ("README.md", "LICENSE")] == [
        "Mine."
    ] * 2
    assert "tiny: irony" in (model_directory / "README.new.md").read_text()
    assert project.repro("export") == []


def test_dvc_add_accepts_user_data(project):
    project.run("dvc", "add", "data/mine")
    untracked = project.run("git", "status", "--short", "--untracked-files", "data")
    assert "data/mine.dvc" in untracked and "data/mine/" not in untracked


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trian": {"epochs": 3}}, "trian: unknown key"),
        ({"name": "my run"}, "name: 'my run' is a directory name"),
        ({"seeds": 0}, "first_bootstrap.foreach"),
    ],
)
def test_invalid_setting_fails_before_any_stage(tmp_path, overrides, message):
    project = Project.create(tmp_path, {})
    project.edit(**overrides)
    output = project.run("dvc", "repro", expect_failure=True)
    assert message in output
    assert parse_stage_names(output) == []
    assert not Path("runs").exists()


def test_check_reports_unused_seed(project):
    project.edit(seeds=[0, 7])
    assert "No run uses seed 7" in project.run("dvc", "repro", "check")
