import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from s3msd.config.loading import validate_params
from s3msd.model.lora import create_adapter
from s3msd.pipeline import resources
from s3msd.pipeline.preflight import RUN_FILTER_VARIABLE, select_required_runs
from s3msd.pipeline.profiles import merge_configs
from s3msd.utils.errors import InputError
from support.factories import load_profile_values


def test_count_parameters_matches_loaded_model(model_type, load_vlm):
    vlm, params = load_vlm(model_type)
    counts = resources.count_parameters(params.model)
    assert counts.weights == vlm.model.num_parameters()
    trainable_count = create_adapter(vlm, params.train, 0).get_nb_trainable_parameters()[0]
    assert counts.lora_per_rank * params.train.lora_rank == trainable_count


def estimate_profile(profile, process_count=1, **overrides):
    """Return the resource estimate of `profile` with LLaVA-1.5-7B's dimensions."""
    transformers.LlavaConfig(text_config={"vocab_size": 32064}).save_pretrained("llava")
    values = merge_configs(
        load_profile_values(profile), {"model": {"name": "llava", "precision": "float16"}}
    )
    params = select_required_runs(validate_params(merge_configs(values, overrides), ""))
    return resources.estimate_resources(
        params, resources.count_parameters(params.model), process_count
    )


def test_estimate_resources_counts_only_selected_runs(monkeypatch):
    adapter_gb = 0.3198 * 4
    assert estimate_profile("paper").disk == pytest.approx(adapter_gb * (2 * 110 + 6), abs=0.1)
    assert estimate_profile("paper-pilot").disk == pytest.approx(adapter_gb * (2 * 3 + 6), abs=0.1)
    for run_filter, adapter_count in {
        '[0, "s3"]': 3,
        "[1, null]": 22,
        '[0, "label-only"]': 4,
    }.items():
        monkeypatch.setenv(RUN_FILTER_VARIABLE, run_filter)
        assert estimate_profile("paper").disk == pytest.approx(
            adapter_gb * (2 * adapter_count + 6), abs=0.1
        )


def test_check_memory_rejects_unquantized_7b_model_on_16_gb():
    resources.check_memory(estimate_profile("llava-16gb"), 16)
    with pytest.raises(InputError, match=r"need 16\.7 GB"):
        resources.check_memory(estimate_profile("llava-16gb", model={"quantisation": None}), 16)


def test_check_resources_rejects_small_gpu_or_disk(monkeypatch):
    estimate = estimate_profile("paper", process_count=4)
    assert estimate.memory == pytest.approx(7.063 * 2 + 0.3198 * 4 * 1.75, abs=0.01)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e13))
    resources.check_resources(estimate, 24, Path())
    with pytest.raises(InputError, match=r"need 16\.4 GB, and the device has 12\.0"):
        resources.check_resources(estimate, 12, Path())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e10))
    with pytest.raises(InputError, match=r"GB of disk, and 10\.0 are free"):
        resources.check_resources(estimate, 24, Path())
