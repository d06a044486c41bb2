"""The stage command: write the fingerprints, or execute one notebook with papermill.

DVC hashes a stage's inputs after it ends. It would attribute the outputs to an input that was
edited meanwhile, and store that in its run cache. A stage therefore fails if its inputs change.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from s3msd.config.loading import load_params, read_yaml
from s3msd.config.paths import FAILURE_LOG_VARIABLE, RunPaths
from s3msd.pipeline.fingerprints import METHOD_PLACEHOLDER, compute_fingerprint, list_sources
from s3msd.pipeline.profiles import prepare_experiment
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_json, write_json


def get_fingerprint_functions(params_file: Path) -> dict[Path, Callable[[], dict[str, str]]]:
    """Map each fingerprint file to the function that computes its content."""
    params = load_params(params_file)
    pipeline_text = params_file.with_name("dvc.yaml").read_text(encoding="utf-8")
    directory = RunPaths(params.name).sources
    return {
        directory / f"{source}.json": partial(compute_fingerprint, source, params)
        for source in list_sources(pipeline_text, {run.method for run in params.runs.trained})
    }


def write_fingerprints(params_file: Path) -> None:
    for path, compute in get_fingerprint_functions(params_file).items():
        write_json(path, compute())


def get_executed_notebook_name(notebook: Path, parameters: dict[str, Any]) -> str:
    """Return a name such as `04_train-s3-seed0-iter2.ipynb`."""
    prefixes = {"seed": "seed", "iteration": "iter"}
    parts = [prefixes.get(name, "") + str(value) for name, value in parameters.items()]
    stem = "-".join([notebook.stem, *parts])
    return stem.replace("05_evaluate-iter0", "05_evaluate-untrained") + ".ipynb"


def format_heading(notebook: Path, parameters: dict[str, Any]) -> str:
    """Return a readable title, since DVC names a matrix stage by zero-based indices."""
    labels = [
        f"{name} {value}" if isinstance(value, int) else value
        for name, value in parameters.items()
        if name != "params_file"
    ]
    title = re.sub(r"^\d+_", "", notebook.stem).replace("_", " ").capitalize()
    return f"== {title}: {', '.join(labels)}".removesuffix(": ")


def run_stage(notebook: Path, output_path: Path, parameters: dict[str, Any]) -> None:
    from s3msd.pipeline.executor import execute_notebook  # The fingerprints need no papermill.

    params_file = Path(parameters["params_file"])
    # DVC_STAGE has the form `pipelines/tweets/dvc.yaml:train@run0-iteration1`.
    name = os.environ.get("DVC_STAGE", "").rpartition(":")[2].partition("@")[0]
    stage = read_yaml(params_file.with_name("dvc.yaml"))["stages"].get(name, {})
    stage = stage.get("do", stage)
    method = parameters.get("method")
    previous = _read_stage_params(stage, params_file, method)
    _check_sources(stage, params_file, output_path, method)
    execute_notebook(notebook, output_path, parameters)
    current = _read_stage_params(stage, params_file, method)
    _check_inputs_unchanged(previous, current, f" in {params_file}")
    _check_sources(stage, params_file, output_path, method)


def _read_stage_params(
    stage: dict[str, Any], params_file: Path, method: str | None
) -> dict[str, Any]:
    """Return the values that `stage` lists under `params`, by dotted key."""
    values = flatten_params(read_yaml(params_file))
    key_lists = [keys for entry in stage.get("params", []) for keys in entry.values()]
    if None in key_lists:  # The stage depends on the entire file.
        return values
    prefixes = tuple(
        f"{key}.".replace(METHOD_PLACEHOLDER, f"{method}") for keys in key_lists for key in keys
    )
    return {key: value for key, value in values.items() if f"{key}.".startswith(prefixes)}


def flatten_params(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat |= flatten_params(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _check_sources(
    stage: dict[str, Any], params_file: Path, output_path: Path, method: str | None
) -> None:
    params = load_params(params_file)
    paths = RunPaths(params.name)
    _check_inputs_unchanged(
        {"name": output_path.parts[:2]}, {"name": paths.root.parts}, f" in {params_file}"
    )
    for source in list_sources(json.dumps(stage.get("deps", [])), [method] if method else []):
        path = paths.sources / f"{source}.json"
        if not path.exists():
            raise InputError(f"{path} does not exist yet. Run `dvc repro` to create it.")
        _check_inputs_unchanged(read_json(path), compute_fingerprint(source, params))


def _check_inputs_unchanged(
    previous: dict[str, Any], current: dict[str, Any], location: str = ""
) -> None:
    if changed_keys := [key for key in previous | current if previous.get(key) != current.get(key)]:
        raise InputError(
            f"{', '.join(changed_keys)}{location} changed while the pipeline was running. DVC "
            "would record the new version as an input, so the stage fails. Rerun the pipeline."
        )


def parse_arguments(arguments: list[str]) -> tuple[Path, Path | None, Path | None, dict[str, Any]]:
    """Return the params file, the notebook, its output path and its parameters."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path, nargs="?", help="omit it to write the fingerprints")
    parser.add_argument("values", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--params", type=Path, default=Path("params.yaml"))
    args = parser.parse_args(arguments)
    if not args.notebook:
        return args.params, None, None, {}
    pairs = (value.split("=", 1) for value in args.values)
    parameters = {
        name: int(value) if name in ("seed", "iteration") else value for name, value in pairs
    }
    directory = RunPaths(load_params(args.params).name).root / "notebooks"
    output_path = directory / get_executed_notebook_name(args.notebook, parameters)
    return args.params, args.notebook, output_path, {"params_file": str(args.params)} | parameters


def main() -> None:
    title = "== Fingerprints"
    try:
        params_file, notebook, output_path, parameters = parse_arguments(sys.argv[1:])
        if notebook and output_path:
            title = format_heading(notebook, parameters)
            print(title, flush=True)
            run_stage(notebook, output_path, parameters)
        else:
            prepare_experiment(params_file)
            write_fingerprints(params_file)
    except (InputError, OSError) as error:
        if FAILURE_LOG_VARIABLE in os.environ:
            with Path(os.environ[FAILURE_LOG_VARIABLE]).open("a", encoding="utf-8") as file:
                file.write(f"\n\n{title}\n{error}")
        sys.exit(f"\n{error}\n")
