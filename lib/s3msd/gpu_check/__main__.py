"""Run every stage on all visible GPUs, with random weights in the shape of a profile's model."""

import argparse
import runpy
import sys
from pathlib import Path

from s3msd.gpu_check.check import run_gpu_check
from s3msd.utils.errors import InputError
from s3msd.utils.project_lib import switch_to_project_lib


def main() -> None:
    parser = argparse.ArgumentParser("python -m s3msd.gpu_check", description=__doc__)
    parser.add_argument("profile", nargs="?", default="paper")
    parser.add_argument("--posts", type=int, nargs=2, metavar=("TRAINING", "EVALUATION"))
    parser.add_argument("--output", type=Path, help="by default, runs/PROFILE/gpu-check.json")
    parser.add_argument("--cpu", action="store_true", help="run even without a GPU")
    args = parser.parse_args()
    if switch_to_project_lib():
        runpy.run_module("s3msd.gpu_check", run_name="__main__")
        return
    output = args.output or Path("runs", args.profile, "gpu-check.json")
    try:
        run_gpu_check(args.profile, args.posts, output, args.cpu)
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
