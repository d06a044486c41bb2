"""Loading a local model sends no request to the Hub."""

import os
import subprocess
import sys

import pytest

from support.servers import EmptyHubHandler, run_server

pytestmark = pytest.mark.xdist_group("exported")

SCRIPT = """
import contextlib, sys
import s3msd, kernels

s3msd.load(sys.argv[1]).predict(sys.argv[2], "Lovely.")
with contextlib.suppress(Exception):  # bitsandbytes requests this, but only on some CPUs.
    kernels.get_kernel("kernels-community/quantization-bitsandbytes", version=1, backend="cpu")
"""


def test_predict_requests_no_hub_kernels(exported_model, evaluation_table):
    with run_server(EmptyHubHandler) as hub:
        process = subprocess.run(
            [sys.executable, "-c", SCRIPT, exported_model, evaluation_table["image"][0]],
            env=os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"},
            capture_output=True,
            text=True,
        )
    assert process.returncode == 0, process.stderr
    assert hub.request_log == []
    assert "kernels-community" not in process.stderr


def test_vlm_disables_hub_kernels(load_vlm):
    """Kernels are downloaded only for a GPU, but `use_kernels` is set on any device."""
    vlm, _ = load_vlm()
    assert vlm.model.use_kernels is False
