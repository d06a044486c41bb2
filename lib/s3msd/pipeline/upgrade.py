"""`make keep`: record a finished run's stages as up to date, if only an upgrade changed them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dvc.dependency import ParamsDependency
from dvc.repo import Repo

from s3msd.pipeline.stage import flatten_params, get_fingerprint_functions
from s3msd.utils.io import read_json

RERUN_STAGES = {"fingerprint", "check", "prepare", "gather", "report", "export", "try_your_own"}
"""These stages do not train. If the output of `prepare` changes, DVC reruns downstream stages."""
NOTEBOOK_FINGERPRINT = re.compile(r"/sources/(experiments/|\d\d_)\w+\.json$")


def find_changed_inputs(pipeline: Path) -> Iterator[str]:
    """Yield what changed since the stages ran, other than the code in lib/s3msd and notebooks/.

    Call it before the `fingerprint` stage overwrites the fingerprints that the stages ran with.
    """
    for path, compute in get_fingerprint_functions(pipeline / "params.yaml").items():
        is_exempt = NOTEBOOK_FINGERPRINT.search(path.as_posix()) or path.stem == "outside"
        if path.exists() and not is_exempt:
            previous = read_json(path)
            current = compute()
            changed = (key for key in previous | current if previous.get(key) != current.get(key))
            yield from (key for key in changed if not key.startswith("s3msd/"))
    with Repo() as repo, repo.lock:
        for stage in repo.stage.collect(str(pipeline / "dvc.yaml")):
            if stage.name == "gather":  # Its run.json must describe the current predictions.
                files = [dep for dep in stage.deps if Path(dep.fs_path).name == "predictions"]
            else:
                files = [*stage.deps, *stage.outs] if _can_commit(stage) else []
            for file in files:
                yield from _find_changes(file)


def commit_stages(pipeline: Path) -> None:
    """Record the finished stages as up to date, except for `RERUN_STAGES`."""
    with Repo() as repo:
        repo.scm_context.quiet = True
        for stage in filter(_can_commit, repo.stage.collect(str(pipeline / "dvc.yaml"))):
            repo.commit(stage.addressing, force=True)


def _can_commit(stage: Any) -> bool:
    is_in_lock = any(out.hash_info for out in stage.outs)
    return stage.name not in RERUN_STAGES and is_in_lock and all(out.exists for out in stage.outs)


def _find_changes(file: Any) -> list[str]:
    """Compare a dependency or output with dvc.lock. An upgrade may add keys and fingerprints."""
    is_new_fingerprint = not file.hash_info and "sources" in Path(file.def_path).parts
    if is_new_fingerprint or NOTEBOOK_FINGERPRINT.search(file.fs_path):
        return []
    if isinstance(file, ParamsDependency):
        previous = flatten_params(file.hash_info.value or {})
        current = flatten_params(file.read_params())
        return [key for key, value in previous.items() if current.get(key, value) != value]
    return list(file.workspace_status())
