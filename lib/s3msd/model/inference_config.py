"""The settings that are stored with an adapter, for `s3msd.load`. This imports no torch."""

from pathlib import Path
from typing import Any

from s3msd import migrations
from s3msd.config.settings import Settings
from s3msd.utils import hub
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_adapter_metadata, write_json
from s3msd.utils.redaction import redact_private_values


def build_inference_config(settings: Settings, revision: str) -> dict[str, Any]:
    """Return the settings that `s3msd.load` needs, without any private path."""
    name = redact_private_values(settings.model.name)
    is_local = Path(settings.model.name).is_dir()
    if is_local:
        write_json(
            hub.get_local_model_pointer(name, revision), str(Path(settings.model.name).resolve())
        )
    base = {"name": name, "revision": settings.model.revision if is_local else revision}
    return {
        "model": settings.model.model_dump(exclude={"adapter", "fast_path"}) | base,
        "prompt": settings.prompt.model_dump(),
        "explains": settings.explains,
        "generation_batch": settings.compute.generation_batch,
    }


def validate_base_revision(adapter: Path, model_name: str, revision: str) -> None:
    """Reject an adapter that was trained on other base weights: it would predict incorrectly."""
    metadata = read_adapter_metadata(adapter)
    expected = metadata["base_revision"]
    if expected == revision or not migrations.has_comparable_revision(metadata):
        return
    is_commit = len(expected) == hub.COMMIT_DIGITS
    hint = (
        f"Set model.revision to {expected} of its Hub repository" if is_commit else "Restore them"
    )
    raise InputError(
        f"{adapter} was trained on other files of {model_name} than are on disk now. {hint}, or "
        "train it again."
    )
