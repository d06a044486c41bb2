"""Factories and helpers that several test modules share."""

import ast
import re
import shutil
import socket
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from PIL import Image

from s3msd.config.loading import read_yaml, validate_params
from s3msd.pipeline.profiles import apply_profile, find_profiles, merge_configs, read_profile
from s3msd.records import DetectedObject, Post, Response
from s3msd.utils.hashing import hash_file

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
PROFILES = find_profiles(ROOT / "profiles")
requires_shared_data = pytest.mark.skipif(
    not SHARED_DATA.exists(), reason="../shared/data does not exist"
)


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 48211\n"
DEFAULTS = read_yaml(ROOT / "params.yaml")
CHOICES = {"turns": DEFAULTS["prompt"]["turns"]}
FREE_FORM = {
    "direct": 'Caption: "{caption}"',
    "turns": [
        {"ask": "Name the main object.", "start": "The main object is a", "max_tokens": 6},
        {
            "ask": 'Caption: "{caption}" How does the writer feel?',
            "start": "The writer feels",
            "max_tokens": 5,
        },
    ],
}


def build_config(**overrides):
    """Return the default config with a free-form prompt, no baseline, and `overrides`."""
    test_defaults = {
        "prompt": FREE_FORM,
        "bootstrap": {"temperature": 0.3},
        "runs": {"matched": []},
    }
    base_config = merge_configs(DEFAULTS, test_defaults)
    return validate_params(merge_configs(base_config, overrides), "test")


def load_profile_values(profile):
    return apply_profile(read_yaml(ROOT / "params.yaml"), read_profile(profile, PROFILES))


def extract_doc_example(page, heading):
    """Return the first Python code block under `heading` in docs/`page`."""
    text = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]


@cache
def import_notebook_definitions(name):
    """Return a notebook's imports, functions and constants as a module, running nothing else."""
    from s3msd.pipeline.fingerprints import parse_notebook

    module = ModuleType(name)
    for statement in parse_notebook(ROOT / "notebooks" / f"{name}.ipynb").body:
        is_constant = (
            isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]).isupper()
        )
        if is_constant or isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef):
            exec(ast.unparse(statement), vars(module))
    return module


def rebuild_report(report_directory):
    """Do what `make tables` does, on `report_directory`."""
    from s3msd.pipeline import publish

    copy_notebooks()
    publish.rebuild_report(report_directory)


def copy_notebooks():
    shutil.copytree(ROOT / "notebooks", "notebooks", dirs_exist_ok=True)
    if not Path("params.yaml").exists():
        shutil.copy(ROOT / "params.yaml", ".")


def write_image(path, seed=0, size=(48, 32)):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size).save(path)
    return path


def make_posts(image_directory, count):
    """Return `count` posts whose images differ in shape and whose captions differ in length."""
    posts = []
    for index in range(count):
        image_size = [(90, 60), (40, 160), (64, 64)][index % 3]
        path = write_image(Path(image_directory, f"{index}.png"), index, image_size)
        objects = (DetectedObject("pet", (0.1, 0.1, 0.9, 0.9)),)
        text = "lovely pet" + " great" * (index % 5)
        label = index % 2
        posts.append(Post(f"p{index}", "train", text, label, str(path), hash_file(path), objects))
    return posts


def make_response(id_, answer, iteration=1, sample=0, log_odds=0.0, about="a pet"):
    replies = (f"The main object is {about}.", "The writer feels lovely.")
    return Response(id_, iteration, sample, replies, log_odds, answer)


def build_two_process_launcher(launcher="torchrun"):
    """Return a `compute.launcher` command for two processes that rendezvous on loopback."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
    node_command = f"torchrun --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank"
    command = {
        "nodes": f"""sh -c '{node_command} 1 "$@" & {node_command} 0 "$@" && wait $!' sh""",
        "torchrun": f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        "accelerate": "accelerate launch --multi_gpu --num_processes 2 --num_machines 1 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port}",
    }[launcher]
    return f"env GLOO_SOCKET_IFNAME=lo {command}"


def skip_without_nltk_data():
    import nltk

    from s3msd.perturb.entities import NLTK_DATA, _is_installed

    if not all(map(_is_installed, NLTK_DATA.values())):
        pytest.skip(f"NLTK's tagger and WordNet are not in {nltk.data.path[0]}")
