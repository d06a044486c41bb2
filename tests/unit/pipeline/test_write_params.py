"""`make params`, and the resulting stage descriptions."""

import re
from pathlib import Path

import pytest

from s3msd.config.loading import read_yaml
from s3msd.pipeline.profiles import generate_pipeline
from s3msd.pipeline.write_params import write_params
from s3msd.utils.errors import InputError
from support.factories import PROFILES, ROOT
from support.project import Project

PARAMS_FILE = Path("params.yaml")


@pytest.fixture(autouse=True)
def project(tmp_path):
    project = Project.create(tmp_path, {})
    PARAMS_FILE.write_text((ROOT / PARAMS_FILE).read_text())
    project.commit()
    return project


def test_write_params_keeps_values_and_comments(project):
    comments = set(re.findall("# .*", PARAMS_FILE.read_text()))
    for profile in PROFILES:
        pipeline = generate_pipeline(profile)
        write_params(pipeline)
        assert read_yaml(PARAMS_FILE) == read_yaml(pipeline / PARAMS_FILE) | {
            "name": f"{profile}-params"
        }
        assert comments - set(re.findall("# .*", PARAMS_FILE.read_text())) == set(), profile
        project.run("git", "restore", "params.yaml")


def test_write_params_rejects_uncommitted_edit(project):
    project.replace("params.yaml", "epochs: 1", "epochs: 7")
    with pytest.raises(InputError, match="uncommitted"):
        write_params(generate_pipeline("sarcnet-loop"))
    assert read_yaml(PARAMS_FILE)["train"]["epochs"] == 7


def test_stage_description_names_method_seed_and_iteration(project):
    write_params(generate_pipeline("sarcnet-loop"))
    descriptions = {stage.name: stage.desc for stage in project.list_stages("dvc.yaml")}
    assert descriptions["train@run4-iteration1"] == "Train star, seed 1, iteration 3"
    assert len(set(descriptions.values())) == len(descriptions)
