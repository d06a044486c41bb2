"""Time the `prepare` notebook, and find its peak memory, on tables of 20,000 and 200,000 posts.

Run from the project's root: `python benchmarks/prepare.py`. Every post has its own small image.
"""

import csv
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from ruamel.yaml import YAML

from s3msd.config.loading import read_yaml
from s3msd.pipeline.profiles import merge_configs


def write_posts(directory: Path, post_count: int) -> None:
    (directory / "images").mkdir(parents=True)
    rng = np.random.default_rng(0)
    with (directory / "posts.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "image", "text", "label"])
        for index in range(post_count):
            coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
            coarse.resize((64, 64)).save(directory / f"images/{index}.jpg")
            caption = f"post {index} says that waiting an hour in the rain is just what it needed"
            writer.writerow([10**17 + index, f"images/{index}.jpg", caption, index % 2])


def measure_stage(root: Path, post_count: int) -> tuple[float, float]:
    """Return the seconds, and the peak memory of the largest process in GB."""
    write_posts(root / "data", post_count)
    overrides = {"data": {"path": "data/posts.csv"}, "focus": {"detector": "local"}}
    YAML().dump(merge_configs(read_yaml(Path("params.yaml")), overrides), root / "params.yaml")
    shutil.copy("notebooks/01_prepare.ipynb", root)
    start = time.perf_counter()
    command = [
        "papermill",
        "--no-progress-bar",
        "--log-level=ERROR",
        "01_prepare.ipynb",
        "out.ipynb",
    ]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=root).pid, 0)
    if status:
        raise SystemExit("The notebook failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9  # Linux counts in KiB.


if __name__ == "__main__":
    for post_count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as directory:
            seconds, gigabytes = measure_stage(Path(directory), post_count)
        print(f"{post_count:>7} posts: {seconds:.0f} s, {gigabytes:.2f} GB", flush=True)
