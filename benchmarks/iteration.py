"""`make bench`: time one iteration with a stock recipe, a tuned one, and both of our paths."""

import argparse
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForImageTextToText

from s3msd.config.loading import load_params
from s3msd.model.parity_check import select_execution_path
from s3msd.model.vlm import VLM
from s3msd.pipeline.profiles import generate_pipeline
from s3msd.utils import hardware
from s3msd.utils.io import write_versioned_json
from workload import ROOT, Workload, make_workload, write_profile_model

TOLERANCES = {"first_step": 0.03, "mean": 0.05}
"""Relative. The recipes round differently in bfloat16, and then diverge step by step."""
RECIPE_MODULES = {"stock": "stock", "tuned": "tuned", "reference": "ours", "ours": "ours"}
Measurements = dict[str, Any]


def measure_phase(phase: Callable[[], list[float]], post_count: int) -> Measurements:
    """Time `phase` without its model loading. On a CPU, the peak memory is the process's so far."""
    load_model = AutoModelForImageTextToText.from_pretrained
    loading_seconds = []

    def load_timed_model(*args: Any, **kwargs: Any) -> Any:
        loading_start = time.perf_counter()
        model = load_model(*args, **kwargs)
        loading_seconds.append(time.perf_counter() - loading_start)
        return model

    hardware.release_memory()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with patch.object(AutoModelForImageTextToText, "from_pretrained", load_timed_model):
        values = phase()
    seconds = time.perf_counter() - start - sum(loading_seconds)
    unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if torch.cuda.is_available():
        peak_bytes = torch.cuda.max_memory_allocated()
    return {
        "seconds": seconds,
        "posts_per_second": post_count / seconds,
        "peak_memory_gb": peak_bytes / 1e9,
        "values": values,
    }


def measure_recipe(recipe: str, workload: Workload, directory: str) -> Measurements:
    os.chdir(directory)
    module = import_module(RECIPE_MODULES[recipe])
    params = workload.params
    select_execution_path(
        VLM(params.model, 0)
    )  # The pipeline's first stage caches this. It also warms up.
    if recipe == "reference":
        model = params.model.model_copy(update={"fast_path": False})
        workload = replace(workload, params=params.model_copy(update={"model": model}))
    post_count = len(workload.posts)
    return {
        "sampling": measure_phase(lambda: module.run_bootstrap(workload), post_count),
        "training": measure_phase(
            lambda: module.run_training(workload), params.train.epochs * post_count
        ),
    }


def measure_in_new_process(recipe: str, workload: Workload) -> Measurements:
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn")) as executor,
    ):
        result = executor.submit(measure_recipe, recipe, workload, directory).result()
    for name, phase in result.items():
        throughput = "{posts_per_second:.2f} posts a second, {peak_memory_gb:.1f} GB".format(
            **phase
        )
        print(f"{recipe}, {name}: {throughput}", flush=True)
    return result


def compare_losses(expected: list[float], actual: list[float]) -> dict[str, float]:
    """Return the relative differences. Exit unless both recipes took the same steps."""
    differences = {
        "first_step": abs(actual[0] / expected[0] - 1),
        "mean": abs(fmean(actual) / fmean(expected) - 1),
    }
    is_close = all(differences[name] <= TOLERANCES[name] for name in differences)
    if len(expected) != len(actual) or not is_close:
        raise SystemExit(f"The recipes' losses disagree:\nstock {expected}\nother {actual}")
    return differences


def summarize_runs(runs: list[Measurements]) -> Measurements:
    """Return the medians by phase, and each run's total time."""
    totals = [sum(phase["seconds"] for phase in run.values()) for run in runs]
    phases = {
        name: {key: median(run[name][key] for run in runs) for key in phase if key != "values"}
        for name, phase in runs[0].items()
    }
    return {"seconds": median(totals), "runs": totals} | phases


def run_benchmark(workload: Workload, repeat_count: int) -> Measurements:
    params = workload.params
    is_smolvlm = VLM(params.model, 0).backbone.tiles
    runs = {recipe: [] for recipe in RECIPE_MODULES if is_smolvlm or recipe != "tuned"}
    for recipe in [*runs] * repeat_count:
        runs[recipe].append(measure_in_new_process(recipe, workload))
    losses = {recipe: runs[recipe][0]["training"]["values"] for recipe in runs}
    summaries = {recipe: summarize_runs(runs[recipe]) for recipe in runs}
    others = [recipe for recipe in runs if recipe != "ours"]
    return summaries | {
        "speedup_over": {
            recipe: summaries[recipe]["seconds"] / summaries["ours"]["seconds"] for recipe in others
        },
        "relative_loss_differences": {
            recipe: compare_losses(losses["stock"], losses[recipe]) for recipe in list(runs)[1:]
        },
        "posts": len(workload.posts),
        "steps": len(losses["ours"]),
        "hardware": hardware.get_hardware_info(params.model.precision),
        "settings": params.model_dump(include={"model", "prompt", "train", "compute"}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?", help="use random weights in its model's shape")
    parser.add_argument("--posts", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="by default, results/bench[-PROFILE].json")
    args = parser.parse_args()
    suffix = f"-{args.profile}" if args.profile else ""
    output_path = args.output or ROOT / f"results/bench{suffix}.json"
    with tempfile.TemporaryDirectory() as directory:
        overrides = {}
        if args.profile:
            profile = load_params(generate_pipeline(args.profile) / "params.yaml")
            overrides = write_profile_model(profile, Path(directory, "model"))
        result = run_benchmark(
            make_workload(args.posts, Path(directory), **overrides), args.repeats
        )
    if args.profile:
        result["settings"]["model"]["name"] = f"random weights in the shape of {profile.model.name}"
    write_versioned_json(output_path, "bench", result)
    speedups = (f"{speedup:.2f} over {name}" for name, speedup in result["speedup_over"].items())
    print(f"Speedup: {', '.join(speedups)}. Wrote {output_path}.")


if __name__ == "__main__":
    main()
