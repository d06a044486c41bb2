"""Generate a pipeline per profile, so that no profile edits `params.yaml` or another's outputs."""

import os
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from s3msd.config.loading import read_yaml, validate_params
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_values
from s3msd.utils.io import CACHE_DIRECTORY, write_atomically

PARAMS_FILE = Path("params.yaml")
PROFILE_DIRECTORY = Path("profiles")


def merge_configs(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge mappings recursively. Any other value, including a list, is replaced."""
    merged = dict(defaults)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_configs(merged[key], value) if is_nested else value
    return merged


def apply_profile(defaults: dict[str, Any], layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge `layers` into `defaults`, and drop the inherited baselines of any removed run."""
    values = reduce(merge_configs, layers, defaults)
    with suppress(LookupError, TypeError, AttributeError):  # Validation reports malformed values.
        runs = values["runs"] = expand_seeds(values["runs"], values["seeds"])
        run_types = (layer.get("runs", {}).keys() for layer in reversed(layers))
        last_types = next(
            (keys for keys in run_types if keys & {"iterated", "explained", "matched"}), None
        )
        if last_types and "matched" not in last_types:
            remaining = [
                (row["method"], row["seed"]) for row in runs["iterated"] + runs["explained"]
            ]
            runs["matched"] = [
                row for row in runs["matched"] if (row["of"], row["seed"]) in remaining
            ]
    return values


def expand_seeds(runs: dict[str, Any], seeds: list[int]) -> dict[str, Any]:
    """Repeat each row that has no `seed` once per seed. Hosted models have no seed."""

    def expand_row(row: dict[str, Any]) -> list[dict[str, Any]]:
        # If `seeds` is empty, keep the row, so that validation reports it.
        return [row] if "seed" in row or not seeds else [row | {"seed": seed} for seed in seeds]

    return {
        run_type: rows
        if run_type == "hosted"
        else [seeded_row for row in rows for seeded_row in expand_row(row)]
        for run_type, rows in runs.items()
    }


def expand_iterations(overrides: dict[str, Any], source: object) -> dict[str, Any]:
    """Replace `iterations: N` with `later_iterations` rows, since DVC has no arithmetic."""
    if "iterations" not in overrides:
        return overrides
    iteration_count = overrides.pop("iterations")
    if type(iteration_count) is not int or iteration_count < 1 or "later_iterations" in overrides:
        raise InputError(f"iterations: in {source}, set 1 or more, and omit later_iterations.")
    return overrides | {
        "later_iterations": [{"k": k, "prev": k - 1} for k in range(2, iteration_count + 1)]
    }


def find_profiles(directory: Path = PROFILE_DIRECTORY) -> dict[str, Path]:
    return {path.stem: path for path in directory.glob("*.yaml")}


def read_profile(
    name: str, profile_paths: dict[str, Path], visited: tuple[str, ...] = ()
) -> list[dict[str, Any]]:
    """Return the override layers of profile `name`, after those of the profiles that it extends."""
    path = profile_paths[name]
    overrides = expand_iterations(read_yaml(path), path)
    optional = overrides.pop("where_present", {})
    if not isinstance(optional, dict) or not all(
        isinstance(layer, dict) for layer in optional.values()
    ):
        raise InputError(f"where_present: in {path}, map each directory to its overrides.")
    layers = [overrides]
    layers += [layer for directory, layer in optional.items() if Path(str(directory)).exists()]
    if "extends" not in overrides:
        return layers
    parent = str(overrides.pop("extends"))
    if parent in (*visited, name) or parent not in profile_paths:
        raise InputError(
            f"extends: in {path}, name another profile that does not extend this one. CHANGELOG.md "
            "lists the replacements for removed profiles."
        )
    return [*read_profile(parent, profile_paths, (*visited, name)), *layers]


def generate_pipeline(profile: str | None) -> Path:
    """Write the `dvc.yaml` and `params.yaml` of `profile`, and return their directory."""
    defaults = read_yaml(PARAMS_FILE)
    profile_paths = find_profiles()
    source = PROFILE_DIRECTORY / f"{profile}.yaml"
    if not profile or (profile == defaults.get("name") and not source.exists()):
        validate_params(defaults, str(PARAMS_FILE))
        return Path()
    if profile not in profile_paths:
        names = ", ".join([str(defaults.get("name")), *sorted(profile_paths)])
        raise InputError(f"{source} does not exist. The profiles are: {names}.")
    if profile == defaults.get("name"):
        raise InputError(
            f"name: {PARAMS_FILE} and {source} would share runs/{profile}. Rename one."
        )
    layers = read_profile(profile, profile_paths)
    values = apply_profile(defaults, layers) | {"name": profile}
    return write_pipeline(values, f"{source} or {PARAMS_FILE}")


def write_pipeline(values: dict[str, Any], origin: str) -> Path:
    """Write `values` and a `dvc.yaml` that reads them to `pipelines/<name>/`."""
    directory = Path("pipelines", validate_params(values, origin).name)
    pipeline = read_yaml(Path("dvc.yaml"))
    for variables in pipeline["vars"]:
        if "params_file" in variables:
            variables["params_file"] = str(directory / PARAMS_FILE)
        if "papermill" in variables:
            variables["papermill"] += f" --params {directory / PARAMS_FILE}"
    for stage in pipeline["stages"].values():
        stage.get("do", stage)["wdir"] = "../.."
    pipeline["stages"]["fingerprint"]["meta"] = {"made_from": hash_values(read_yaml(PARAMS_FILE))}
    _write_yaml(directory / PARAMS_FILE, values, origin.replace(" or ", " and "))
    _write_yaml(directory / "dvc.yaml", pipeline, "dvc.yaml")
    return directory


def _write_yaml(path: Path, values: dict[str, Any], origin: str) -> None:
    yaml = YAML()
    yaml.representer.ignore_aliases = lambda _: True
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.write(f"# Written by `make` from {origin}. Edits here are overwritten.\n")
        yaml.dump(values, file)


def prepare_experiment(params_file: Path) -> None:
    if "DVC_EXP_BASELINE_REV" in os.environ:
        _validate_experiment_params(params_file)
        _link_ignored_inputs(Path(os.environ["DVC_ROOT"]))


def _validate_experiment_params(params_file: Path) -> None:
    """Reject `dvc exp run -S key=value` for a profile: it edits only the root `params.yaml`."""
    stage = read_yaml(params_file.with_name("dvc.yaml"))["stages"]["fingerprint"]
    params_hash = stage.get("meta", {}).get("made_from")
    if params_file != PARAMS_FILE and params_hash != hash_values(read_yaml(PARAMS_FILE)):
        raise InputError(
            f"{PARAMS_FILE} has changed since {params_file} was written, and this pipeline reads "
            "only the latter, so the experiment would show new parameters with old metrics. Revert "
            f"the change, and use `make sweep PROFILE={params_file.parent.name} SET=key=a,b`, or "
            f"`-S {params_file}:key=value`."
        )


def _link_ignored_inputs(project_root: Path) -> None:
    """Symlink `data/*` and the cache, since a queued experiment gets only git-tracked files."""
    (project_root / CACHE_DIRECTORY).mkdir(exist_ok=True)
    for source in (*project_root.glob("data/*"), project_root / CACHE_DIRECTORY):
        link = source.relative_to(project_root)
        if not os.path.lexists(link):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(source)
