"""The wheel, `s3msd init`, and the files that the repository ships."""

import json
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import nbformat
import pytest

from s3msd.cli import main
from support.factories import ROOT
from support.project import Project


def test_init_rejects_nonempty_directory(capsys):
    Path("notes.txt").write_text("mine")
    assert main(["init", "."]) == 1
    assert "not an empty directory" in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("notes.txt")]


def test_help_skips_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-c", "import s3msd.cli as c; c.main(['-h'])"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "s3msd.cli" in imported
    assert not any(f" {name}\n" in imported for name in ("torch", "numpy", "pandas", "pydantic"))


def test_notebooks_have_no_outputs_and_match_story():
    def read_cells(path):
        return json.loads(path.read_text())["cells"]

    def read_sources(path):
        sources = ("".join(cell["source"]) for cell in read_cells(path))
        return [text for text in sources if not text.startswith(("# Parameters\n", "> This copy"))]

    for path in ROOT.glob("notebooks/**/*.ipynb"):
        assert not any(cell.get("outputs") for cell in read_cells(path))
    for source in ROOT.glob("notebooks/*.ipynb"):
        assert read_sources(ROOT / "story" / source.name) == read_sources(source), source.name
    assert "shows **iteration 2 of 2**" in (ROOT / "story/04_train.ipynb").read_text()


@pytest.mark.slow
def test_wheel_project_uses_project_lib(tiny_model, tmp_path, monkeypatch):
    def run_command(*command):
        subprocess.run([str(argument) for argument in command], check=True)

    run_command(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--quiet", ROOT
    )
    run_command(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        *Path().glob("*.whl"),
    )
    # Reuse this environment's dependencies, which saves gigabytes, but not its editable s3msd.
    [packages] = Path("env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python.with_name("dvc").write_text(f'#!/bin/sh\nexec "{python}" -m dvc "$@"\n')
    python.with_name("dvc").chmod(0o755)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    run_command(python.with_name("s3msd"), "init", "mine")
    project = Project.create(tmp_path / "mine", tiny_model(), files=[])
    project.replace("lib/s3msd/data/loading.py", " layout)", " layout, from project lib)")
    path_variable = f"PATH={python.parent}:/usr/local/bin:/usr/bin:/bin"
    assert "from project lib" in project.run(
        "env", "-u", "PYTHONPATH", path_variable, "dvc", "repro", "prepare"
    )
    assert project.run("dvc", "config", "core.analytics").strip() == "false"
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1", "stored"))
    run_command(
        python.with_name("s3msd"), "predict", "models/tiny", "data/mine/other.csv", "-o", "out.csv"
    )
    assert len(Path("out.csv").read_text().splitlines()) > 4


def test_init_project_stages_notebooks_without_outputs():
    assert main(["init", "mine"]) == 0
    path = Path("mine/notebooks/01_prepare.ipynb")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[1].outputs = [nbformat.v4.new_output("stream", text="private caption")]
    nbformat.write(notebook, path)
    run_git = partial(subprocess.check_output, cwd="mine", text=True)
    run_git(["git", "add", "--renormalize", "."])
    for source in ROOT.glob("notebooks/**/*.ipynb"):
        assert run_git(["git", "show", f":{source.relative_to(ROOT)}"]) == source.read_text()
    assert "private caption" in path.read_text()


def test_checkout_with_autocrlf_keeps_lf():
    assert main(["init", "mine"]) == 0
    command = ["git", "-c", "core.autocrlf=true", "checkout-index", "--all", "--prefix=../copy/"]
    subprocess.run(command, cwd="mine", check=True)
    for name in ("slurm/seed.sbatch", "data/scenes/scenes.csv"):
        assert Path("copy", name).read_bytes() == (ROOT / name).read_bytes()


def test_make_install_rejects_old_python_before_creating_environment():
    Path("sitecustomize.py").write_text("import sys; sys.version_info = (3, 14)")
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, ".")
    command = ["make", "install", f"PYTHON=PYTHONPATH=. {sys.executable}", "VENV=.venv"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode
    assert "Python 3.15 or newer is required" in result.stderr
    assert not Path(".venv").exists()
