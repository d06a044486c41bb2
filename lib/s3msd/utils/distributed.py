"""This process's rank and the world size. Without a launcher, they are 0 and 1."""

import os
from collections.abc import Callable, Sequence
from typing import Any

WORKER_VARIABLE = "S3MSD_WORKER"
"""Set by `worker.py`. A cluster may set `RANK` in the notebook's process too."""


Launcher = Callable[[Callable[[], list[Any]]], list[Any]]
"""Calls a job on every rank, and concatenates the returned lists."""


def run_locally[T](job: Callable[[], list[T]]) -> list[T]:
    return job()


def get_rank() -> int:
    return _read_worker_variable("RANK", 0)


def get_local_rank() -> int:
    return _read_worker_variable("LOCAL_RANK", 0)


def get_world_size() -> int:
    return _read_worker_variable("WORLD_SIZE", 1)


def get_rank_shard[T](items: Sequence[T]) -> Sequence[T]:
    return items[get_rank() :: get_world_size()]


def _read_worker_variable(name: str, default: int) -> int:
    return int(os.environ.get(name, default)) if WORKER_VARIABLE in os.environ else default
