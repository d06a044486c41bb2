"""Run every stage on all visible GPUs, with random weights in the shape of a profile's model."""

import math
import shlex
import shutil
import sys
import tempfile
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from s3msd.config.loading import load_params
from s3msd.config.pipeline import PipelineConfig
from s3msd.gpu_check import random_model
from s3msd.gpu_check.workload import GpuWorkload, measure_peak_memory, probe_devices
from s3msd.model.parity_check import create_synthetic_post
from s3msd.pipeline.launcher import launch_distributed
from s3msd.pipeline.profiles import generate_pipeline
from s3msd.pipeline.resources import (
    ParameterCounts,
    check_memory,
    count_parameters,
    estimate_resources,
)
from s3msd.training.sampler import MicroBatchPlan, build_batch_schedule
from s3msd.utils import hardware
from s3msd.utils.errors import InputError
from s3msd.utils.io import CACHE_DIRECTORY, write_versioned_json

MMSD2_POST_COUNTS = (19_816, 5_823)
"""Training posts, and evaluation posts including RedEval's."""
AMBIGUOUS_FRACTIONS = (0, 0.3, 0.37)
"""The fraction of posts in all three sets, by iteration, as measured on `sarcnet-loop`."""
CAPTION = " the" * 24
PARTS = {
    "bootstrap": GpuWorkload.run_bootstrap,
    "train_plain": GpuWorkload.run_self_training,
    "train_and_stop": GpuWorkload.train_until_sigterm,
    "resume": GpuWorkload.resume_training,
    "predict": GpuWorkload.run_prediction,
}
"""The workload's steps, by their key under `parts` in gpu-check.json."""


def run_gpu_check(
    profile: str, post_counts: tuple[int, int] | None, output_path: Path, allow_cpu: bool
) -> None:
    params = load_params(generate_pipeline(profile) / "params.yaml")
    if not (torch.cuda.is_available() or allow_cpu):
        hardware.check_driver()
        raise InputError("There is no GPU here, so nothing was checked.")
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY, prefix="gpu-check-") as directory:
        result = run_workload(params, _get_launcher_command(params), Path(directory))
    limit = params.data.pilot or sys.maxsize
    train_count, evaluation_count = post_counts or (
        min(params.data.train_posts or MMSD2_POST_COUNTS[0], limit),
        min(MMSD2_POST_COUNTS[1], 3 * limit),
    )
    devices = result["devices"]
    hours = estimate_hours(params, result["parts"], len(devices), train_count, evaluation_count)
    result |= {"profile": profile, "model": params.model.model_dump()}
    result |= {"hours": sum(hours.values()), "hours_by_run": hours}
    result |= {"posts": [train_count, evaluation_count]}
    write_versioned_json(output_path, "gpu-check", result)
    device = devices[0]
    first_run = next(iter(hours))
    print(
        f"Passed on {len(devices)} × {device['device']} in {device['precision']}, with a peak of "
        f"{result['peak_memory_gb']:.1f} of {device['memory_gb']:.1f} GB in tensors.\n"
        f"With {train_count:,} training and {evaluation_count:,} evaluation posts, {first_run} "
        f"would take about {hours[first_run]:.1f} hours, and all of {profile} "
        f"{result['hours']:.1f}. Wrote {output_path}."
    )


def run_workload(params: PipelineConfig, launcher: str, directory: Path) -> dict[str, Any]:
    """Run each of `PARTS` in new processes, as the pipeline runs each stage."""
    devices = launch_distributed(partial(probe_devices, params.model.precision), launcher)
    model_directory = directory / "model"
    random_model.write_config_and_processor(params, model_directory)
    model = params.model.model_copy(update={"name": str(model_directory), "adapter": None})
    _check_resources(params, count_parameters(model), devices, directory)
    random_model.write_weights(model_directory)
    post_count = max(len(devices) * params.compute.generation_batch, params.train.batch_size)
    posts = [create_synthetic_post(directory, index, CAPTION) for index in range(post_count)]
    workload = GpuWorkload(params.model_copy(update={"model": model}), posts, directory)
    parts = {}
    for name, step in PARTS.items():
        by_rank = launch_distributed(
            partial(measure_peak_memory, partial(step, workload)), launcher
        )
        part = parts[name] = by_rank[0] | {"memory_gb": max(row["memory_gb"] for row in by_rank)}
        line = f"{name.replace('_', ' ').capitalize()}: passed, {part['memory_gb']:.1f} GB"
        if "posts_per_second" in part:
            part["posts_per_second"] = min(row["posts_per_second"] for row in by_rank)
            line += f", {part['posts_per_second']:.2f} posts a second"
        print(f"{line}. {part.get('path', '')}".strip(), flush=True)
    peak_memory_gb = max(part["memory_gb"] for part in parts.values())
    return {"devices": devices, "peak_memory_gb": peak_memory_gb, "parts": parts}


def estimate_hours(
    params: PipelineConfig,
    parts: dict[str, Any],
    process_count: int,
    train_count: int,
    evaluation_count: int,
) -> dict[str, float]:
    """Return each run's hours. docs/gpus.md lists what the estimate omits."""
    bootstrap_cost, self_training_cost, ambiguous_cost, prediction_cost = (
        1 / parts[name]["posts_per_second"] / 3600 for name in PARTS if name != "resume"
    )
    hours_by_run = {}
    for run in params.runs.trained:
        method = params.methods[run.method]
        if method.classifier:
            continue
        settings = params.get_method_settings(run.method)
        train = settings.train
        plan = MicroBatchPlan.create(train.batch_size, process_count, settings.compute.micro_batch)
        is_iterated = run in params.runs.iterated
        uses_pairs = any(map(settings.losses.get, ("calibration", "focusing", "text_dpo")))
        hours = 0.0
        for iteration in params.iterations if is_iterated or run in params.runs.matched else [1]:
            fraction = uses_pairs * AMBIGUOUS_FRACTIONS[:iteration][-1]
            post_cost = estimate_time_per_post(fraction, self_training_cost, ambiguous_cost, plan)
            hours += train.count_samples(train_count) * post_cost
        if method.retrieves:
            hours *= 2  # Each post has two images.
        if is_iterated:
            response_count = len(params.iterations) * train_count * settings.bootstrap.samples
            hours += response_count * bootstrap_cost
        candidate_count = max(params.experiments.candidates) if run in params.runs.verified else 1
        hours += (
            params.get_last_iteration(run) * candidate_count * evaluation_count * prediction_cost
        )
        hours_by_run[f"{run.method}-seed{run.seed}"] = hours
    return hours_by_run


def estimate_time_per_post(
    ambiguous_fraction: float,
    self_training_cost: float,
    ambiguous_cost: float,
    plan: MicroBatchPlan,
) -> float:
    """Simulate 100 steps of the real schedule, in which each pass waits for its slowest process."""
    post_count = 100 * plan.batch_size
    ambiguous_count = math.ceil(ambiguous_fraction * post_count)
    costs = [ambiguous_cost] * ambiguous_count + [self_training_cost] * (
        post_count - ambiguous_count
    )
    total = 0.0
    for batch in build_batch_schedule([0] * post_count, 1, plan.batch_size, seed=0):
        micro_batches = plan.partition_batch(batch, costs)
        loads = [sum(costs[index] for index in micro_batch) for micro_batch in micro_batches]
        total += sum(map(max, batched(loads, plan.world_size)))
    # The costs were measured on uniform batches, in which each process has this many posts.
    return total / (100 * math.ceil(plan.batch_size / plan.world_size))


def _check_resources(
    params: PipelineConfig, counts: ParameterCounts, devices: list[Any], directory: Path
) -> None:
    estimate = estimate_resources(params, counts, len(devices))
    check_memory(estimate, min(device["memory_gb"] for device in devices))
    # The weights, two checkpoints with Adam's moments, and two adapters.
    disk_gb = (2 * counts.weights + 10 * 4 * counts.lora_per_rank * params.train.lora_rank) / 1e9
    free_gb = shutil.disk_usage(directory).free / 1e9
    if disk_gb > free_gb:
        raise InputError(
            f"The check needs {disk_gb:.0f} GB in {CACHE_DIRECTORY}, and {free_gb:.0f} are free."
        )


def _get_launcher_command(params: PipelineConfig) -> str:
    """Return `compute.launcher`, or else a command that starts one process per GPU."""
    if torch.cuda.device_count() > 1:
        return params.compute.launcher or "torchrun --standalone --nproc-per-node gpu"
    return params.compute.launcher or shlex.quote(sys.executable)
