"""`s3msd init DIR`: create a working copy of the project, with its own `lib/`."""

import shutil
import subprocess
import tomllib
from pathlib import Path

from s3msd.pipeline.git_filter import configure_git_filter
from s3msd.utils.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
README = """# An S³-MSD project

Run `dvc repro`, read the executed notebooks in `runs/scenes/notebooks/`, edit `params.yaml`, and
run it again. The notebooks use the code in `lib/`. The manual is in `docs/`; to train on your own
posts, start with [docs/data.md](docs/data.md).
"""


def init_project(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} is not an empty directory. Choose a new one.")
    if not shutil.which("git"):
        raise InputError("DVC needs git. Install it, and run this again.")
    # A checkout has the template files at its root. A wheel has the copies in `force-include`.
    template_root = PACKAGE_DIRECTORY.parents[1]
    if not (template_root / "dvc.yaml").exists():
        template_root = PACKAGE_DIRECTORY.parent / "s3msd_project"
    pyproject = tomllib.loads((template_root / "pyproject.toml").read_text(encoding="utf-8"))
    names = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    ignore_patterns = shutil.ignore_patterns("__pycache__", ".ipynb_checkpoints")
    sources = {name: template_root / name for name in names} | {"lib/s3msd": PACKAGE_DIRECTORY}
    for name, path in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, directory / name, ignore=ignore_patterns)
        else:
            shutil.copy(path, directory / name)
    (directory / "README.md").write_text(README, encoding="utf-8")

    def run_git(*arguments: str) -> int:
        return subprocess.run(["git", "-C", directory, *arguments], capture_output=True).returncode

    if run_git("init") or run_git("add", "--all"):
        raise InputError(f"git could not create a repository in {directory}. Run `git init` there.")
    configure_git_filter(directory)
    if run_git("commit", "--message", "Start an S³-MSD project"):
        print("The files are staged but not committed: check git's user.name and user.email.")
    print(f"Created {directory}. Next: cd {directory} && dvc repro")
