"""`make params PROFILE=name`: let plain `dvc repro` run a profile."""

import subprocess
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from s3msd.config.loading import read_yaml
from s3msd.pipeline.profiles import PARAMS_FILE
from s3msd.utils.errors import InputError
from s3msd.utils.io import write_atomically


def write_params(pipeline: Path) -> None:
    """Copy a profile's settings into `params.yaml`, keeping its comments."""
    if pipeline == Path():
        raise InputError("Name the profile to copy: `make params PROFILE=sarcnet-loop`.")
    status_command = ["git", "status", "--porcelain", "--ignored", str(PARAMS_FILE)]
    if subprocess.check_output(status_command):
        raise InputError(
            f"{PARAMS_FILE} has uncommitted changes. Commit them, or `git restore` it."
        )
    # The profile's own pipeline owns runs/<profile>, and DVC rejects overlapping outputs.
    values = read_yaml(pipeline / PARAMS_FILE) | {"name": f"{pipeline.name}-params"}
    yaml = YAML()
    yaml.width = 1000
    yaml.preserve_quotes = True
    yaml.indent(sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    document = yaml.load(PARAMS_FILE)
    _update_changed_values(document, values)
    with write_atomically(PARAMS_FILE) as temporary_path:
        yaml.dump(document, temporary_path)
    print(f"Wrote {PARAMS_FILE}. `dvc repro` now runs these settings, in runs/{values['name']}.")


def _update_changed_values(document: dict[str, Any], values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(document.get(key), dict):
            _update_changed_values(document[key], value)
        elif key not in document or document[key] != value:
            document[key] = value
