"""Implement the Makefile's targets: `python -m s3msd.tasks TASK [PROFILE]`."""

import argparse
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub

from s3msd.config.loading import load_params
from s3msd.config.paths import INTERACTIVE_OUTPUT_VARIABLE, RunPaths
from s3msd.config.pipeline import PipelineConfig
from s3msd.perturb.detection import detect_objects
from s3msd.pipeline.dvc_api import get_target_stages, list_stale_stages, reproduce_stages
from s3msd.pipeline.preflight import (
    FETCH_ONLY_VARIABLE,
    RUN_FILTER_VARIABLE,
    check_detector,
    fetch_models,
    find_missing_inputs,
    select_detection_posts,
)
from s3msd.pipeline.profiles import generate_pipeline
from s3msd.pipeline.signals import INTERRUPTED_STATUS, handle_stop_signals, stop_stage_and_raise
from s3msd.pipeline.stage import get_fingerprint_functions
from s3msd.pipeline.write_params import write_params
from s3msd.records import Post, read_posts
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_json
from s3msd.utils.project_lib import switch_to_project_lib
from s3msd.utils.redaction import redact_private_values


def run_repro(pipeline: Path, seed: int | None, method: str | None, pull: bool) -> None:
    # The first stages repeat these checks, but DVC skips them if they ran on any machine.
    params = load_params(pipeline / "params.yaml")
    if (RunPaths(params.name).root / "checked.json").exists():
        fetch_models(params)
    if any(focus.detector == "cloud-vision" for focus in params.focus_configs):
        check_detector(_read_prepared_posts(params), params)
    os.environ[RUN_FILTER_VARIABLE] = json.dumps([seed, method])
    if pull:
        # Prepare the data locally first, or `pull` would request it from the remote.
        reproduce_stages(pipeline, "prepare")
    reproduce_stages(pipeline, *get_target_stages(params, seed, method), pull=pull)
    if seed is None and method is None:
        from s3msd.evaluation.diagnostics import format_run_summary

        print(format_run_summary(RunPaths(params.name)))


def keep_finished_run(pipeline: Path) -> None:
    """After an upgrade, mark a finished run's training as up to date, and rebuild its report."""
    from s3msd.pipeline.publish import find_config_differences, has_uncommitted_code
    from s3msd.pipeline.upgrade import commit_stages, find_changed_inputs

    params = load_params(pipeline / "params.yaml")
    metadata_file = RunPaths(params.name).report / "run.json"
    if not metadata_file.exists():
        raise InputError(f"runs/{params.name} has no report, so there is no finished run to keep.")
    current = {
        "params": redact_private_values(params.model_dump()),
        "models": redact_private_values(fetch_models(params)),
    }
    if changed := find_config_differences(redact_private_values(read_json(metadata_file)), current):
        raise InputError(
            f"runs/{params.name} was made with another `{changed[0]}`. Restore the settings that "
            f"{metadata_file} lists, or train again with `make repro`."
        )
    if changed := list(dict.fromkeys(find_changed_inputs(pipeline))):
        raise InputError(
            f"runs/{params.name} cannot be kept: {', '.join(changed[:5])} changed after it ran, "
            "or was not recorded then. Restore that, or train again with `make repro`."
        )
    if has_uncommitted_code():
        raise InputError(
            "lib/, notebooks/ or dvc.yaml has uncommitted changes. If an upgrade made them, commit "
            "them. If they are your own, train again with `make repro`."
        )
    reproduce_stages(pipeline, "fingerprint")
    commit_stages(pipeline)
    run_repro(pipeline, None, None, pull=False)


def run_dry(pipeline: Path, seed: int | None, method: str | None) -> None:
    """List the stale stages and their missing inputs, without any download or API request."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    params = load_params(pipeline / "params.yaml")
    errors = find_missing_inputs(params)
    changed_paths = set()
    # The fingerprints are not written, since a running stage compares its inputs with them.
    for path, compute in get_fingerprint_functions(pipeline / "params.yaml").items():
        try:
            if compute() != (read_json(path) if path.exists() else None):
                changed_paths.add(path.resolve())
        except InputError as error:
            errors.append(str(error))
    stages = list_stale_stages(pipeline, changed_paths, *get_target_stages(params, seed, method))
    print(f"Up to {len(stages)} stages would run:", *stages, sep="\n  ", flush=True)
    if errors:
        raise InputError("\n- ".join(["\nMissing or invalid inputs:", *dict.fromkeys(errors)]))
    print("All required datasets and models are available.")


def run_sweep(pipeline: Path, settings: str) -> None:
    """Validate every grid point, and then run each point's pipeline."""
    from s3msd.pipeline.sweep import build_sweep_table, generate_point_pipeline, parse_grid

    points = parse_grid(settings)
    pipelines = [generate_point_pipeline(point, pipeline) for point in points]
    for point_pipeline in pipelines:
        reproduce_stages(point_pipeline, "report")
    print("\nValidation macro-F1 (BLEU-4 for single-class data), over each method's seeds:\n")
    print(build_sweep_table(points, pipelines).to_markdown(index=False, disable_numparse=True))


def push_stages(pipeline: Path) -> None:
    """Push the finished stages to the DVC remote, where `repro --pull` finds them."""
    _run_dvc("push", "--run-cache", str(pipeline / "dvc.yaml"))


def _run_dvc(*arguments: str) -> None:
    if subprocess.run(["dvc", *arguments], check=False).returncode:
        raise InputError(f"`dvc {' '.join(arguments)}` failed; the cause is above.")


def fetch_inputs(pipeline: Path, detect_all: bool) -> None:
    """Run the stages up to `prepare`, which download the inputs of all later stages."""
    params = load_params(pipeline / "params.yaml")
    for name, revision in fetch_models(params).items():
        print(f"{name} is on disk at revision {revision}.", flush=True)
    os.environ[FETCH_ONLY_VARIABLE] = "1"
    reproduce_stages(pipeline, "prepare")
    if detect_all:
        for focus, posts in select_detection_posts(_read_prepared_posts(params), params).items():
            detect_objects(posts, focus)
    # Make `dvc repro` on another machine rerun the `check` stage.
    (RunPaths(params.name).root / "checked.json").unlink()


def _read_prepared_posts(params: PipelineConfig) -> list[Post]:
    files = [RunPaths(params.name).data / name for name in ("train.jsonl", "evaluation.jsonl")]
    return [post for path in files if path.exists() for post in read_posts(path)]


def _load_finished_config(pipeline: Path, *stages: str) -> PipelineConfig:
    params = load_params(pipeline / "params.yaml")
    file = pipeline / "dvc.yaml"
    _run_dvc("repro", "--quiet", f"{file}:fingerprint")
    command = ["dvc", "status", "--json", "--with-deps", *(f"{file}:{stage}" for stage in stages)]
    status = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if status.returncode or (
        {name.split(":")[-1] for name in json.loads(status.stdout)} - {"fingerprint"}
    ):
        raise InputError(
            f"runs/{params.name} is unfinished or out of date. Run `make repro` first."
        )
    return params


def copy_executed_notebooks(pipeline: Path) -> None:
    from s3msd.pipeline.executed_notebooks import get_output_directory, write_executed_notebooks

    params = _load_finished_config(pipeline, "try_your_own")
    directory = get_output_directory(params)
    write_executed_notebooks(params, directory)
    print(f"Wrote {directory}/.")


def rebuild_tables(profile: str | None) -> None:
    """Rebuild tables and figures from the predictions in `results/`: one profile's, or all."""
    from s3msd.pipeline.publish import rebuild_report

    directories = [
        path.parent for path in sorted(Path("results").glob(f"{profile or '*'}/run.json"))
    ]
    if not directories:
        raise InputError(f"results/{profile or ''} has no predictions. Run `make publish` first.")
    for directory in directories:
        rebuild_report(directory)
        print(f"Wrote the tables and figures in {directory}.")


def publish_results(pipeline: Path, seed: int | None, method: str | None) -> None:
    """Replace `results/<profile>` with the finished report, or add some finished runs to it."""
    from s3msd.pipeline.executor import execute_notebook
    from s3msd.pipeline.publish import add_to_results, replace_results

    params = load_params(pipeline / "params.yaml")
    directory = Path("results", params.name)
    if seed is None and method is None:
        _load_finished_config(pipeline, "report")
        replace_results(RunPaths(params.name).report, directory, params)
    else:
        _load_finished_config(pipeline, *get_target_stages(params, seed, method))
        parameters = {"params_file": str(pipeline / "params.yaml"), "seed": seed, "method": method}
        # Use an empty directory: read no interactive outputs, and overwrite no stage's outputs.
        with tempfile.TemporaryDirectory() as temporary_path:
            os.environ[INTERACTIVE_OUTPUT_VARIABLE] = temporary_path
            execute_notebook(
                Path("notebooks/06_gather.ipynb"),
                Path(temporary_path, "06_gather.ipynb"),
                parameters,
            )
            add_to_results(
                RunPaths(params.name, Path(temporary_path)).report_inputs, directory, params
            )
    print(f"Wrote {directory}.")


def _ensure_git_repository() -> None:
    """Run `git init` if needed: DVC requires a repository, and a downloaded archive has none."""
    if not shutil.which("git"):
        raise InputError("DVC needs git. Install it, and run this again.")
    if not any((directory / ".git").exists() for directory in (Path.cwd(), *Path.cwd().parents)):
        print("DVC requires a git repository; running `git init`.", flush=True)
        subprocess.run(["git", "init", "--quiet"], check=True)


def main() -> None:
    simple_tasks = {
        "keep": keep_finished_run,
        "params": write_params,
        "push": push_stages,
        "story": copy_executed_notebooks,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "task", choices=["repro", "publish", "fetch", "sweep", "tables", *simple_tasks]
    )
    parser.add_argument("profile", nargs="?")
    parser.add_argument("--detect", action="store_true", help="fetch: also run object detection")
    parser.add_argument("--seed", type=int, help="repro, publish: only this seed's runs")
    parser.add_argument("--method", help="repro, publish: only this method's runs")
    parser.add_argument("--pull", action="store_true", help="repro: reuse the remote's stages")
    parser.add_argument("--dry", action="store_true", help="repro: only list and check them")
    parser.add_argument("--set", default="", metavar="KEY=A,B", help="sweep: keys and values")
    args = parser.parse_args()
    if switch_to_project_lib():
        runpy.run_module("s3msd.tasks", run_name="__main__")
        return
    if args.dry and args.task != "repro":
        print(f"Dry run: skipping `{args.task}`.")
        return
    handle_stop_signals(stop_stage_and_raise)
    try:
        if args.task == "tables":
            rebuild_tables(args.profile)
            return
        pipeline = generate_pipeline(args.profile)
        _ensure_git_repository()
        if args.task == "fetch":
            fetch_inputs(pipeline, args.detect)
        elif args.dry:
            run_dry(pipeline, args.seed, args.method)
        elif args.task == "repro":
            run_repro(pipeline, args.seed, args.method, args.pull)
        elif args.task == "sweep":
            run_sweep(pipeline, args.set)
        elif args.task == "publish":
            publish_results(pipeline, args.seed, args.method)
        else:
            simple_tasks[args.task](pipeline)
    except InputError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)  # The stage has printed how to resume.


if __name__ == "__main__":
    main()
