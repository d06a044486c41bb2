"""`make keep`, the changelog's upgrade step, on a run of the last release."""

import json
import shutil
import subprocess

import pytest

from support.factories import ROOT, make_posts
from support.project import PROJECT_FILES, TASKS, Project, parse_stage_names

LAST_RELEASE = "7191095"


@pytest.mark.slow
def test_keep_preserves_training_from_last_release(tiny_model, tmp_path):
    archive = subprocess.run(
        ["git", "archive", LAST_RELEASE, *PROJECT_FILES], cwd=ROOT, stdout=subprocess.PIPE
    )
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {LAST_RELEASE}")
    project = Project(tmp_path)
    subprocess.run(["tar", "-x"], input=archive.stdout, check=True)
    project.run("git", "init", "--quiet")
    rows = [
        f"images/{index}.png,pet {index},{index % 2}"
        for index, _ in enumerate(make_posts("data/mine/images", 12))
    ]
    (tmp_path / "data/mine/posts.csv").write_text("\n".join(["image,text,label", *rows]))
    profile = {
        "extends": "photos",
        "data": {"path": "data/mine/posts.csv"},
        "model": tiny_model(),
        "guards": {"min_class_share": 0},
        "train": {"min_steps": 0},
        "methods": {"star": {"code": "mine.py"}},
    }
    (tmp_path / "mine.py").write_text("import s3msd.losses\nFACTOR = 1")
    (tmp_path / "profiles/mine.yaml").write_text(json.dumps(profile))
    project.run(*TASKS, "repro", "mine")
    weights = tmp_path / "models/mine/adapter_model.safetensors"
    expected_weights = weights.read_bytes()

    # Simulate `git pull`, which also deletes the modules and notebooks that were renamed.
    for name in ("lib", "notebooks"):
        shutil.rmtree(tmp_path / name)
    for name in PROJECT_FILES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, name, dirs_exist_ok=True)
        else:
            shutil.copy(ROOT / name, name)
    project.replace("profiles/mine.yaml", '"min_steps": 0', '"min_steps": 9')
    assert "made with another `train`" in project.run(*TASKS, "keep", "mine", expect_failure=True)
    project.replace("profiles/mine.yaml", '"min_steps": 9', '"min_steps": 0')
    project.replace("mine.py", "= 1", "= 50")
    assert "mine.py changed after it ran" in project.run(
        *TASKS, "keep", "mine", expect_failure=True
    )
    project.replace("mine.py", "= 50", "= 1")
    assert "uncommitted changes" in project.run(*TASKS, "keep", "mine", expect_failure=True)
    project.commit()
    executed_stages = parse_stage_names(project.run(*TASKS, "keep", "mine"))
    assert executed_stages == ["check", "export", "gather", "prepare", "report", "try_your_own"]
    assert weights.read_bytes() == expected_weights


@pytest.mark.slow
def test_keep_rejects_posts_prepared_after_training(project):
    files = [project.root / "models/tiny/trained-on.json", project.root / "runs/tiny/posts.html"]
    expected = [path.read_bytes() for path in files]
    project.replace("data/mine/posts.csv", "<b>pet</b>", "<b>cat</b>")
    project.run(*TASKS, "fetch")
    assert "data/train.jsonl" in project.run(*TASKS, "keep", expect_failure=True)
    assert [path.read_bytes() for path in files] == expected
