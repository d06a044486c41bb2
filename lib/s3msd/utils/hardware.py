"""Select the device, the dtype and the attention kernel."""

import ctypes
import gc
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import torch

from s3msd.utils import distributed
from s3msd.utils.errors import InputError

TORCH_BUILD_HINT = (
    f"torch {torch.__version__}. Install a compatible build (docs/gpus.md), or set "
    "CUDA_VISIBLE_DEVICES to '' to use the CPU."
)


def get_device() -> torch.device:
    """Return this rank's device without initializing CUDA."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", distributed.get_local_rank())


def init_device() -> torch.device:
    device = get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for each new shape, and a bootstrap has thousands.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def probe_device() -> str:
    """Run one operation on this rank's device, and return the device name."""
    check_driver()
    if not torch.cuda.is_available():
        return "CPU"
    try:
        matrix = torch.ones(8, 8, device=init_device())
        (matrix @ matrix).sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"GPU {distributed.get_local_rank()} raised {cause!r} with {TORCH_BUILD_HINT}"
        ) from None
    return str(torch.cuda.get_device_name())


def check_driver() -> None:
    """Raise if torch cannot use a visible GPU. Call it before a launcher, which would crash."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or is_hidden:
        return
    if gpu_info := _query_nvidia_gpu():
        raise InputError(
            f"This machine's GPU and driver ({gpu_info}) cannot be used by {TORCH_BUILD_HINT}"
        )


def _query_nvidia_gpu() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    process = subprocess.run(query, capture_output=True, text=True, check=False)
    return "" if process.returncode else process.stdout.partition("\n")[0]


def select_dtype(precision: str) -> torch.dtype:
    """Resolve `auto` to bfloat16 only if it is native, since emulation is slower.

    Older GPUs get float16, since a 7B model in float32 exceeds their memory.
    """
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if torch.cuda.is_available():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def select_attention(device: torch.device, dtype: torch.dtype) -> str:
    """Return `matmul` for half precision on a CPU, where SDPA is slower."""
    return "matmul" if device.type == "cpu" and dtype != torch.float32 else "sdpa"


def configure_allocator() -> None:
    """Make the allocator reuse freed memory, and limit oneDNN's caches."""
    # oneDNN, the CPU bfloat16 backend, caches kernels for 1,024 shapes by default: 0.6 MB each.
    # The first cache must hold all shapes of a pass: at 16, matrix products take twice as long.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
    # glibc would unmap each large tensor, causing page faults for the next one.
    if platform.libc_ver()[0] == "glibc":
        # These option numbers are from malloc.h.
        trim_threshold = -1
        mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**30)


def release_memory() -> None:
    """Return freed memory to the system, for other processes."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def get_hardware_info(precision: str) -> dict[str, str | int]:
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "processor": _get_cpu_name(),
        "processes": distributed.get_world_size(),
        "threads": torch.get_num_threads(),
        "precision": str(select_dtype(precision)).removeprefix("torch."),
        "attention": select_attention(get_device(), select_dtype(precision)),
        "torch": str(torch.__version__),
    }


def get_total_memory_gb() -> float:
    if torch.cuda.is_available():
        return float(torch.cuda.get_device_properties(get_device()).total_memory / 1e9)
    return float(psutil.virtual_memory().total / 1e9)


def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.machine()
