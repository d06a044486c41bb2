"""Read `params.yaml`, and report each key that fails validation."""

import difflib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from s3msd.config.pipeline import PipelineConfig
from s3msd.config.settings import BaseConfig
from s3msd.utils.errors import InputError


def read_yaml(path: Path) -> dict[str, Any]:
    """Read YAML 1.2, as DVC does: `3e-5` is a number and `no` is a string."""
    try:
        values = YAML(typ="safe").load(path.read_bytes()) or {}
    except (OSError, YAMLError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must contain `key: value` lines.")
    return values


def load_params(path: str | Path = "params.yaml") -> PipelineConfig:
    return validate_params(read_yaml(Path(path)), source=str(path))


def validate_params(values: dict[str, Any], source: str) -> PipelineConfig:
    try:
        return PipelineConfig.model_validate(values)
    except ValidationError as error:
        messages = "\n  ".join(map(_format_validation_error, error.errors()))
        raise InputError(f"Fix these settings in {source}:\n  {messages}") from None


def _format_validation_error(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    error_type = error["type"]
    if key == "iterations":
        return f"{key}: only a profile may set it; here, use later_iterations"
    if error_type == "missing" and error["loc"][0] == "runs" and key.endswith(".seed"):
        return f"{key}: missing; only in a profile does it default to each of `seeds`"
    if error_type == "extra_forbidden":
        schemas: list[type[BaseConfig]] = [*BaseConfig.__subclasses__(), PipelineConfig]
        valid_keys = [name for schema in schemas for name in schema.model_fields]
        field = error["loc"][-1]
        matches = difflib.get_close_matches(str(field), valid_keys, n=1)
        hint = f"; did you mean {matches[0]}?" if matches and matches[0] != field else ""
        return f"{key}: unknown key{hint}"
    if error_type == "missing":
        return f"{key}: missing"
    if error_type == "string_pattern_mismatch" and "A-Z" in error["ctx"]["pattern"]:
        return f"{key}: {error['input']!r} is a directory name; use only letters, digits, - and _"
    if error_type == "list_type":
        return f"{key}: write a list, such as [{error['input']}]"
    if error_type == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return f"{key}: {error['msg']}, not {error['input']!r}"
