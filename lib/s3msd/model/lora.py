"""Create, load and save LoRA adapters on the language model, and optionally on the projector."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors import safe_open

from s3msd import migrations
from s3msd.config.settings import ModelConfig, TrainConfig
from s3msd.model.backbones import get_projector_path
from s3msd.model.inference_config import validate_base_revision
from s3msd.model.kernels import fuse_lora
from s3msd.model.parity_check import select_execution_path
from s3msd.model.vlm import VLM
from s3msd.utils import distributed, hardware
from s3msd.utils.code_hash import hash_module_with_imports
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_file, hash_values
from s3msd.utils.io import read_adapter_metadata, write_atomically, write_versioned_json
from s3msd.utils.redaction import redact_private_values

CODE_HASH = hash_module_with_imports(__name__)
WEIGHTS_NAME = "adapter_model.safetensors"
ADAPTER_FILES = {"s3msd.json", "adapter_config.json", WEIGHTS_NAME}


def create_adapter(vlm: VLM, settings: TrainConfig, seed: int) -> Any:
    """Add a new adapter to every linear layer of the language model. It changes no output yet."""
    select_execution_path(vlm)
    target_pattern = _build_target_pattern(vlm, vlm.decoder_path)
    if settings.projector:
        target_pattern += "|" + _build_target_pattern(vlm, get_projector_path(vlm.backbone))
        vlm.disable_projector_cache()
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=target_pattern,
    )
    torch.manual_seed(seed)
    vlm.identity = hash_values(vlm.identity, CODE_HASH, settings, seed)
    return fuse_lora(get_peft_model(vlm.model, config).eval())


def load_adapter(vlm: VLM, directory: Path, trainable: bool = False) -> Any:
    """Load an adapter into `vlm`, and select the path that the adapter was trained on."""
    metadata = read_adapter_metadata(directory)
    validate_base_revision(directory, vlm.settings.name, vlm.revision)
    vlm.has_seen_references = metadata.get("saw_references", False)
    vlm.set_execution_path(is_fast=migrations.is_fast_path(metadata))
    if migrations.has_legacy_chat_format(metadata) and not trainable:
        vlm.chat_format = replace(vlm.chat_format, is_legacy=True)
    weights_hash = hash_file(directory / WEIGHTS_NAME)
    vlm.identity = hash_values(vlm.identity, CODE_HASH, weights_hash, vlm.chat_format)
    with safe_open(directory / WEIGHTS_NAME, "numpy") as file:
        stored_keys = set(file.keys())
    if any(f".{vlm.backbone.projector}." in key for key in stored_keys):
        vlm.disable_projector_cache()
    # By default, PEFT reads the file onto GPU 0 in every process.
    adapter = PeftModel.from_pretrained(
        vlm.model, str(directory), is_trainable=trainable, torch_device="cpu"
    ).eval()
    # PEFT only warns of unmatched weights, and the untrained model would then predict.
    expected_keys = get_peft_model_state_dict(adapter, save_embedding_layers=False).keys()
    if mismatched_keys := stored_keys ^ expected_keys:
        raise InputError(
            f"{directory} does not fit {vlm.settings.name}: {len(mismatched_keys)} weights, such "
            f"as {min(mismatched_keys)}, are in only one of them. Export or train it again."
        )
    if trainable:
        # At each checkpoint, PEFT would look a model's name up on the Hub, even a private one.
        adapter.peft_config["default"].base_model_name_or_path = str(vlm.directory)
        return fuse_lora(adapter)
    if vlm.dtype == torch.float32 and not vlm.settings.quantisation:
        return adapter.merge_and_unload()
    # Merging into 16-bit or 4-bit weights would round a small update away.
    for name, weight in adapter.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(vlm.dtype)
    return fuse_lora(adapter)


def load_model(settings: ModelConfig, feature_cache_gb: float, adapter: str | Path | None) -> VLM:
    """Return the model for inference, with `adapter`, or else with `model.adapter` if set."""
    vlm = VLM(settings, feature_cache_gb)
    if directory := adapter or settings.adapter:
        load_adapter(vlm, Path(directory))
    else:
        select_execution_path(vlm)
    return vlm


def save_adapter(
    vlm: VLM, adapter: Any, directory: Path, inference_config: dict[str, Any] | None = None
) -> None:
    """Write a standard PEFT adapter, with our metadata in s3msd.json."""
    if distributed.get_rank() > 0:  # With ZeRO-2, every process has all the weights.
        return
    if directory.exists() and {path.name for path in directory.iterdir()} - ADAPTER_FILES:
        raise InputError(f"{directory} holds other files than an adapter's. Name a new directory.")
    base_name = redact_private_values(vlm.settings.name)
    adapter.peft_config["default"].base_model_name_or_path = base_name
    metadata = {
        "base_revision": vlm.revision,
        "saw_references": vlm.has_seen_references,
        "fast_path": vlm.is_fast,
        "hardware": hardware.get_hardware_info(vlm.settings.precision),
    } | (inference_config or {})
    with write_atomically(directory) as temporary_path:
        adapter.save_pretrained(temporary_path, save_embedding_layers=False)
        (temporary_path / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.
        write_versioned_json(temporary_path / "s3msd.json", "adapter", metadata)


def _build_target_pattern(vlm: VLM, module_path: str) -> str:
    """Return a regular expression for the names of all linear layers under `module_path`."""
    layer_names = {
        name.rpartition(".")[2]
        for name, module in vlm.model.get_submodule(module_path).named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    return rf"{re.escape(module_path)}\.(.*\.)?({'|'.join(sorted(layer_names))})"
