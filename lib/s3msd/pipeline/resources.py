"""Estimate a run's memory and disk from the model's configuration, and reject it if too large."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from s3msd.config.pipeline import PipelineConfig
from s3msd.config.settings import ModelConfig
from s3msd.model.backbones import detect_backbone
from s3msd.model.loading import build_empty_model, get_decoder_path
from s3msd.utils import hardware, hub
from s3msd.utils.errors import InputError

NF4_BYTES = 4.127 / 8
"""Bytes per weight, including the double-quantized scales."""


@dataclass(frozen=True)
class ParameterCounts:
    weights: int
    quantizable: int
    """The weights of the language model's linear layers."""
    lora_per_rank: int


@dataclass(frozen=True)
class ResourceEstimate:
    """Lower bounds, in GB."""

    memory: float
    disk: float

    def __str__(self) -> str:
        return (
            f"The model and its optimizer take {self.memory:.1f} GB on each device, and the "
            f"adapters {self.disk:.1f} GB of disk."
        )


def count_parameters(model_config: ModelConfig) -> ParameterCounts:
    directory = hub.download_config(model_config.name, model_config.revision)
    detect_backbone(directory, model_config.picture_size)  # It rejects an unsupported model.
    model = build_empty_model(directory)
    modules = model.get_submodule(get_decoder_path(model)).modules()
    linear_layers = [module for module in modules if isinstance(module, torch.nn.Linear)]
    return ParameterCounts(
        weights=model.num_parameters(),
        quantizable=sum(layer.weight.numel() for layer in linear_layers),
        lora_per_rank=sum(layer.in_features + layer.out_features for layer in linear_layers),
    )


def estimate_resources(
    params: PipelineConfig, counts: ParameterCounts, process_count: int
) -> ResourceEstimate:
    bytes_per_weight = hardware.select_dtype(params.model.precision).itemsize
    lora_rank = max(
        params.get_method_settings(run.method).train.lora_rank for run in params.runs.trained
    )
    lora_bytes = 4 * counts.lora_per_rank * lora_rank
    quantized_count = counts.quantizable if params.model.quantisation else 0
    frozen_bytes = (
        bytes_per_weight * (counts.weights - quantized_count) + NF4_BYTES * quantized_count
    )
    # LoRA's weights, and its gradients and two Adam moments, which ZeRO-2 shards.
    memory = frozen_bytes + lora_bytes * (1 + 3 / process_count)
    # DVC keeps a second copy of each output, and two checkpoints hold Adam's moments.
    lora_runs = [run for run in params.runs.trained if not params.methods[run.method].classifier]
    disk = lora_bytes * (2 * sum(map(params.get_last_iteration, lora_runs)) + 6)

    return ResourceEstimate(memory / 1e9, disk / 1e9)


def check_memory(estimate: ResourceEstimate, memory_gb: float) -> None:
    if estimate.memory > memory_gb:
        raise InputError(
            f"The model and its optimizer need {estimate.memory:.1f} GB, and the device has "
            f"{memory_gb:.1f}. Use a smaller model.name or train.lora_rank. The profile "
            "llava-16gb has every other setting that saves memory."
        )


def check_resources(estimate: ResourceEstimate, memory_gb: float, run_directory: Path) -> None:
    check_memory(estimate, memory_gb)
    written_bytes = sum(path.stat().st_size for path in run_directory.glob("*/*/*/adapter/*"))
    run_directory.mkdir(parents=True, exist_ok=True)
    free_gb = shutil.disk_usage(run_directory).free / 1e9
    if estimate.disk - 2 * written_bytes / 1e9 > free_gb:
        raise InputError(
            f"The adapters and checkpoints need {estimate.disk:.1f} GB of disk, and {free_gb:.1f} "
            "are free. Free disk space, or select one run: `make repro SEED=0 METHOD=s3`."
        )
