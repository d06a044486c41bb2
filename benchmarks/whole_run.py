"""Time `dvc repro` stage by stage, in a copy of a commit and from empty caches. Linux only."""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import psutil

from s3msd.utils import hardware
from s3msd.utils.io import write_versioned_json
from workload import ROOT


def measure_command(command: list[str], directory: Path) -> dict[str, Any]:
    """Return the time and peak memory of `command`, including its child processes."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(directory / "lib"),
        "PYTHONUNBUFFERED": "1",
    }
    start = time.perf_counter()
    initial_cpu_seconds = _get_cpu_seconds()
    peak = 0
    process = subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    )
    with ThreadPoolExecutor(1) as reader:
        stages = reader.submit(_time_stages, process.stdout, start)
        while process.poll() is None:
            peak = max(peak, sum(map(_get_memory_bytes, psutil.Process().children(recursive=True))))
            time.sleep(0.5)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return {
        "seconds": sum(stages.result().values()),
        "cpu_seconds": _get_cpu_seconds() - initial_cpu_seconds,
        "peak_memory_gb": peak / 1e9,
        "stages": stages.result(),
    }


def _time_stages(output: IO[str], start: float) -> dict[str, float]:
    starts = [("before the first stage", start)]
    for line in output:
        if stage := re.match(r"Running stage '(.+)'", line):
            starts.append((stage[1], time.perf_counter()))
    starts.append(("", time.perf_counter()))
    return {name: end - stage_start for (name, stage_start), (_, end) in pairwise(starts)}


def _get_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _get_memory_bytes(process: psutil.Process) -> int:
    """Return the proportional set size, so that shared pages count once."""
    with suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0


def measure_default_run(commit: str, directory: Path) -> dict[str, Any]:
    subprocess.run(["git", "clone", "--quiet", ROOT, directory], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=directory, check=True)
    return measure_command(["dvc", "repro"], directory) | {
        "hardware": hardware.get_hardware_info("auto")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="HEAD")
    parser.add_argument("--keep", type=Path, help="a new directory to run in, which is not deleted")
    parser.add_argument("--output", type=Path, default=ROOT / "results/bench-run.json")
    args = parser.parse_args()
    commit = subprocess.check_output(["git", "rev-parse", args.commit], cwd=ROOT, text=True).strip()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (args.keep or Path(temporary_directory)).absolute()
        result = measure_default_run(commit, directory)
    output = args.output
    write_versioned_json(output, "bench", {"commit": commit} | result)
    for stage, seconds in result["stages"].items():
        print(f"{seconds:7.1f} s  {stage}")
    print(
        f"{result['seconds']:7.1f} s in all, and {result['peak_memory_gb']:.1f} GB. Wrote {output}."
    )


if __name__ == "__main__":
    main()
