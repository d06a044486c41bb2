"""The schema of `runs` in `params.yaml`: the methods and seeds to run."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

from s3msd.config.settings import (
    BaseConfig,
    ExplanationMode,
    MethodName,
    NonEmptyString,
    NonNegativeInt,
)

ALWAYS_REPORTED = ("zero-shot", "zero-shot-tuned", "text-only")
RESERVED_NAMES = {
    *ALWAYS_REPORTED,
    *("untrained", "data", "sources", "predictions", "curves"),
    *("notebooks", "metrics", "report", "comparisons"),
}
"""A method's name is also its directory in a run, and its row in the report."""
TRAINED_RUN_TYPES = ("iterated", "matched", "verified", "explained")


class Run(BaseConfig):
    method: MethodName
    seed: NonNegativeInt
    of: MethodName | None = None
    """In `matched` and `verified`, the method whose run with the same seed this one depends on."""


class ComparedPair(BaseConfig):
    first: MethodName
    second: MethodName
    seed: NonNegativeInt


class HostedModelConfig(BaseConfig):
    name: MethodName
    url: Annotated[str, Field(pattern=r"^https?://")]
    model: NonEmptyString
    key_variable: NonEmptyString | None


class RunsConfig(BaseConfig):
    iterated: list[Run]
    matched: list[Run]
    verified: list[Run]
    explained: list[Run]
    hosted: list[HostedModelConfig]
    probed: list[Run]
    compared: list[ComparedPair]

    @property
    def trained(self) -> list[Run]:
        return [*self.iterated, *self.matched, *self.verified, *self.explained]


def validate_runs(
    runs: RunsConfig,
    modes: Mapping[str, ExplanationMode],
    seeds: list[int],
    external_names: Iterable[str],
) -> None:
    """Validate `runs` against each method's `explains` mode and the keys of `report.files`."""
    run_types: dict[str, str] = {}
    for run_type in TRAINED_RUN_TYPES:
        rows = getattr(runs, run_type)
        for index, run in enumerate(rows):
            key = f"runs.{run_type}.{index}"
            first_type = run_types.setdefault(run.method, run_type)
            if run.method in RESERVED_NAMES or first_type != run_type:
                raise ValueError(f"{key}.method: {run.method!r} is taken; rename the method")
            if any((run.method, run.seed) == (row.method, row.seed) for row in rows[:index]):
                raise ValueError(f"{key}: this run is listed twice")
            if run_type == "iterated" and run.seed not in seeds:
                raise ValueError(f"{key}.seed: add {run.seed} to `seeds` too")
            _validate_run(run, run_type, key, modes)
    _validate_dependencies(runs, modes)
    names = [*run_types, *RESERVED_NAMES, *external_names, *(row.name for row in runs.hosted)]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"report.files or runs.hosted: the name {duplicates[0]!r} is taken")


def _validate_run(run: Run, run_type: str, key: str, modes: Mapping[str, ExplanationMode]) -> None:
    if run.method not in modes:
        raise ValueError(f"{key}.method: {run.method!r} is not one of `methods`")
    if bool(run.of) != (run_type in ("matched", "verified")):
        raise ValueError(f"{key}.of: set it in runs.matched and runs.verified only")
    if run_type != "matched" and not modes[run.method]:
        raise ValueError(f"{key}: a method that does not explain goes in runs.matched")
    if run_type != "explained" and modes[run.method] == "after":
        raise ValueError(f"{key}: a method that explains after goes in runs.explained")


def _validate_dependencies(runs: RunsConfig, modes: Mapping[str, ExplanationMode]) -> None:
    """Raise if a run that another depends on or evaluates is not listed."""

    def require_run(run_type: str, method: str | None, seed: int, candidates: list[Run]) -> None:
        if (method, seed) not in [(run.method, run.seed) for run in candidates]:
            section = "explained" if modes.get(method or "") == "after" else "iterated"
            raise ValueError(f"runs.{run_type}: add {method} with seed {seed} to runs.{section}")

    for run in runs.matched:
        require_run("matched", run.of, run.seed, runs.iterated + runs.explained)
    for run in runs.verified:
        require_run("verified", run.of, run.seed, runs.iterated)
    for run in runs.probed:
        require_run("probed", run.method, run.seed, runs.iterated)
    for pair in runs.compared:
        for method in (pair.first, pair.second):
            require_run("compared", method, pair.seed, runs.iterated + runs.verified)
