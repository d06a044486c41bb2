"""Device selection on a CPU, and on a mocked GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from s3msd.pipeline.launcher import launch_distributed
from s3msd.utils import hardware
from s3msd.utils.errors import InputError


@pytest.fixture
def gpu(monkeypatch):
    """Mock a GPU, and yield the devices that are passed to `torch.cuda.set_device`."""
    initialized_devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "set_device", initialized_devices.append)
    yield initialized_devices
    torch.backends.cuda.enable_cudnn_sdp(True)


def test_select_dtype_falls_back_to_float16(gpu, monkeypatch):
    assert hardware.select_dtype("auto") == torch.float16
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert hardware.select_dtype("auto") == torch.bfloat16


def test_init_device_is_deferred_and_disables_cudnn_attention(load_vlm, tiny_model, request):
    tiny_model()
    initialized_devices = request.getfixturevalue("gpu")
    assert load_vlm()[0].device == torch.device("cuda", 0)
    assert initialized_devices == []
    assert initialized_devices == [hardware.init_device()]
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_probe_device_reports_missing_kernels(gpu, monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nA page of advice.")

    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    with pytest.raises(InputError, match=r"GPU 0 raised 'CUDA error: no kernel.*'.*docs/gpus\.md"):
        hardware.probe_device()


def test_probe_device_rejects_unusable_gpu_unless_hidden(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert hardware.probe_device() == "CPU"
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 535.104'\n")
    Path("nvidia-smi").chmod(0o755)
    with pytest.raises(InputError, match=r"Tesla V100, 535\.104.*CUDA_VISIBLE_DEVICES"):
        hardware.probe_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.probe_device() == "CPU"


@pytest.mark.parametrize("launcher", [None, pytest.param(sys.executable, marks=pytest.mark.slow)])
def test_launch_distributed_translates_oom_error(launcher):
    def raise_oom_error():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(InputError, match=r"^The GPU ran out of memory\. Lower compute"):
        launch_distributed(raise_oom_error, launcher)


def test_configure_allocator_bounds_kernel_cache():
    """Call oneDNN directly, since torch uses it for bfloat16 only on CPUs with native support."""
    script = """
import psutil, torch
from s3msd.utils import hardware
hardware.configure_allocator()
weight = torch.zeros(16, 576)
for rows in range(1, 900):
    torch.ops.mkldnn._linear_pointwise(torch.zeros(rows, 576), weight, None, "none", [], "")
    if rows in (200, 899):
        print(psutil.Process().memory_info().rss)
"""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This torch has no oneDNN")
    environment = {key: value for key, value in os.environ.items() if "_CACHE_CAPACITY" not in key}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    initial_rss, final_rss = map(int, output.split())
    assert final_rss - initial_rss < 100e6
