"""A copy of this repository in a temporary directory, driven through its real commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import networkx
import pandas as pd
import psutil
from dvc.repo import Repo
from pytest import MonkeyPatch
from ruamel.yaml import YAML

from s3msd.config.loading import read_yaml
from s3msd.config.paths import INTERACTIVE_OUTPUT_VARIABLE
from s3msd.pipeline.fingerprints import STAGE_PARAMETERS
from s3msd.pipeline.profiles import generate_pipeline, merge_configs
from s3msd.pipeline.stage import parse_arguments, write_fingerprints
from support.factories import ROOT, make_posts

PROJECT_FILES = [
    "lib",
    "notebooks",
    "profiles",
    "slurm",
    "data/scenes",
    ".dvc/config",
    ".dvc/.gitignore",
]
PROJECT_FILES += ["params.yaml", "dvc.yaml", "data.dvc", "Makefile", ".dvcignore", ".gitignore"]
FINAL_STAGES = ["export", "gather", "report", "try_your_own"]
TASKS = ("python", "-m", "s3msd.tasks")


@dataclass
class Project:
    root: Path

    @classmethod
    def create(cls, root, model, files=PROJECT_FILES):
        """Create a project on a tiny model and a custom table, with all three losses active."""
        for name in files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, root / name)
        boxes = json.dumps([{"label": "pet", "box": [0.1, 0.1, 0.7, 0.7]}])
        rows = [
            {
                "image": f"images/{index}.png",
                "text": f"<b>pet</b> {index}",
                "label": index % 2,
                "boxes": boxes,
                "explanation": f"The pet is great {index}.",
                "true choices": f"{'unpleasant' if index % 2 else 'pleasant'} | positive",
            }
            for index, _ in enumerate(make_posts(root / "data/mine/images", 44))
        ]
        pd.DataFrame(rows[:40]).to_csv(root / "data/mine/posts.csv", index=False)
        pd.DataFrame(rows[40:]).to_csv(root / "data/mine/other.csv", index=False)
        project = cls(root)
        project.run("git", "init", "--quiet")
        project.edit(
            name="tiny",
            data={"path": "data/mine/posts.csv", "shift": "data/mine/other.csv"},
            model=model,
            prompt={"direct": 'Caption: "{caption}"'},
            bootstrap={"samples": 2, "temperature": 1},
            # A random-weight model generates no words, and may predict one class for every post.
            guards={"max_alike": 1, "min_class_share": 0},
            train={"epochs": 2, "batch_size": 2, "learning_rate": 0.002, "lora_dropout": 0.1},
            compute={"generation_batch": 2, "checkpoint_steps": 3},
            runs={"matched": []},
            later_iterations=[],
        )
        return project

    def copy(self, root):
        return Project(shutil.copytree(self.root, root, symlinks=True))

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "Test")

    def edit(self, **overrides):
        path = self.root / "params.yaml"
        YAML().dump(merge_configs(read_yaml(path), overrides), path)

    def replace(self, file, old, new):
        path = self.root / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    @property
    def environment(self):
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.root / "lib"),
            "HF_HUB_OFFLINE": "1",
        }
        environment.pop("PYTEST_CURRENT_TEST", None)  # ipykernel behaves differently under it.
        return environment

    def start(self, *command, output=subprocess.PIPE):
        return subprocess.Popen(
            command,
            cwd=self.root,
            env=self.environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def start_training(self):
        """Start `dvc repro`. Return the process and its output once training has begun."""
        dvc = self.start("dvc", "repro", "--single-item", "first_train@run0-iteration0")
        output = ""
        while not output.endswith("Training:"):
            output += dvc.stdout.read(1)
            assert dvc.poll() is None, output
        return dvc, output

    def list_processes(self):
        """Return the processes whose cwd is `root`, including the kernel of a killed stage."""
        processes = psutil.process_iter(["cwd"])
        return [process for process in processes if process.info["cwd"] == str(self.root)]

    def run(self, *command, expect_failure=False):
        process = self.start(*command)
        output = process.communicate()[0]
        assert bool(process.returncode) == expect_failure, output
        return output

    def repro(self, *targets):
        """Run `dvc repro` and return the stages that ran, except `fingerprint`."""
        return parse_stage_names(self.run("dvc", "repro", *targets))

    def list_stages(self, file):
        """Return the stages of the `dvc.yaml` at `file`, in topological order."""
        with Repo(str(self.root)) as repo:
            ordered = networkx.topological_sort(repo.index.graph.reverse())
            return [stage for stage in ordered if Path(stage.path) == self.root / file]

    def run_in_process(self, profile=None, only=""):
        """Run the notebooks of `dvc.yaml` in DVC's order, but in this process, to save time."""
        if not (self.root / "lib").is_symlink():
            shutil.rmtree(self.root / "lib")
            (self.root / "lib").symlink_to(ROOT / "lib")
        with chdir(self.root), MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv(INTERACTIVE_OUTPUT_VARIABLE, ".")
            pipeline = generate_pipeline(profile) / "dvc.yaml"
            write_fingerprints(pipeline.with_name("params.yaml"))
            for stage in self.list_stages(pipeline):
                if ".ipynb" not in stage.cmd or only not in stage.name:
                    continue
                assert [str(path) for path in stage.deps if not path.exists] == [], stage.name
                executed_notebook = _execute_stage(stage.cmd)
                missing = [Path(out.fs_path) for out in stage.outs if not out.exists]
                assert missing == [self.root / executed_notebook], stage.name

    def read_predictions_csv(self, name="tiny"):
        return (self.root / f"runs/{name}/report/predictions/s3-seed0.csv").read_text()


def _execute_stage(command):
    _, source, executed_notebook, parameters = parse_arguments(shlex.split(command)[2:])
    executed_notebook.parent.mkdir(parents=True, exist_ok=True)
    parameters = dict.fromkeys(STAGE_PARAMETERS) | parameters
    namespace = {"__name__": "__main__"}
    for cell in json.loads(Path(source).read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), source, "exec"), namespace)
            namespace |= parameters if cell["metadata"].get("tags") == ["parameters"] else {}
    plt.close("all")
    return executed_notebook


def parse_stage_names(output):
    names = (name.split(":")[-1] for name in re.findall(r"Running stage '(.+)'", output))
    return sorted(name for name in names if name != "fingerprint")
