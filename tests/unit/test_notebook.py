"""Running a notebook interactively."""

import shutil
from pathlib import Path

import pytest

from s3msd.notebook import begin
from s3msd.pipeline.executor import execute_notebook
from s3msd.utils.errors import InputError
from support.factories import ROOT, copy_notebooks


@pytest.fixture(autouse=True)
def _project_files(_change_to_tmp_path):
    copy_notebooks()
    shutil.copytree(ROOT / "profiles", "profiles")
    shutil.copy(ROOT / "dvc.yaml", ".")


@pytest.mark.parametrize("params_file", ["sarcnet-loop", "profiles/sarcnet-loop.yaml"])
def test_begin_accepts_profile(params_file):
    params, paths = begin(params_file)
    assert params.seeds == [0, 1, 2]
    assert paths.out.root == Path("scratch/runs/sarcnet-loop")


def test_begin_lists_profiles_for_unknown_name():
    with pytest.raises(InputError, match="The profiles are: scenes, "):
        begin("sarcnet-lop")


@pytest.mark.slow
def test_interactive_report_preserves_published_directory():
    directory = shutil.copytree(ROOT / "results/met-meme", Path("results/met-meme"))
    shutil.rmtree(directory / "tables")
    parameters = {"params_file": "params.yaml", "folder": str(directory)}
    execute_notebook(Path("notebooks/07_report.ipynb"), Path("executed.ipynb"), parameters)
    assert not (directory / "tables").exists()
    assert Path("scratch/results/met-meme/tables/main.md").exists()
