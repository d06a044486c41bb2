"""An adapter loads only onto the base weights that it was trained on."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

import s3msd
from s3msd.model.lora import create_adapter, load_model, save_adapter
from s3msd.model.vlm import VLM
from s3msd.pipeline.fingerprints import compute_fingerprint
from s3msd.pipeline.preflight import check_initial_adapter
from s3msd.utils.errors import InputError
from support.factories import build_config, import_notebook_definitions

OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40
EXPORT_DIRECTORY = Path("models/exported")


def export_new_adapter(model):
    params = build_config(model=model)
    vlm = VLM(params.model, 0)
    save_adapter(vlm, create_adapter(vlm, params.train, 0), Path("adapter"))
    import_notebook_definitions("08_export").export_model(
        params, Path("adapter"), pd.DataFrame(), [], [], EXPORT_DIRECTORY
    )
    return params


@pytest.fixture
def update_main_ref(tiny_model, monkeypatch):
    """A function that points `main` at `NEW_COMMIT`, in a Hub cache that has both commits."""
    repository = Path("cache/models--some--model").absolute()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for commit in (OLD_COMMIT, NEW_COMMIT):
        shutil.copytree(tiny_model()["name"], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(OLD_COMMIT)
    return lambda: (repository / "refs/main").write_text(NEW_COMMIT)


def test_export_pins_commit_and_pipeline_rejects_other_commit(tiny_model, update_main_ref):
    model = tiny_model() | {"name": "some/model"}
    params = export_new_adapter(model)
    update_main_ref()
    assert s3msd.load(EXPORT_DIRECTORY)._vlm.revision == OLD_COMMIT
    with pytest.raises(InputError, match=f"Set model.revision to {OLD_COMMIT}"):
        load_model(params.model, 0, Path("adapter"))

    model |= {"adapter": str(EXPORT_DIRECTORY)}
    with pytest.raises(InputError, match=f"Set model.revision to {OLD_COMMIT}"):
        check_initial_adapter(build_config(model=model))
    check_initial_adapter(build_config(model=model | {"revision": OLD_COMMIT}))


@pytest.mark.parametrize("source", ["model", "detector", "methods/s3", "methods/retrieval"])
def test_fingerprint_follows_updated_main_ref(update_main_ref, source):
    detector = "supplied" if "retrieval" in source else "local"
    params = build_config(
        model={"name": "some/model"},
        focus={"detector": detector, "local_model": "some/model"},
        methods={"retrieval": {"encoder": "some/model"}},
    )
    assert compute_fingerprint(source, params) == {"some/model": OLD_COMMIT}
    update_main_ref()
    assert compute_fingerprint(source, params) == {"some/model": NEW_COMMIT}


def test_load_accepts_moved_base_and_rejects_modified_base(tiny_model, tmp_path):
    base_directory = shutil.copytree(tiny_model()["name"], tmp_path / "base")
    export_new_adapter(tiny_model() | {"name": str(base_directory)})
    moved_directory = shutil.copytree(base_directory, Path("moved"), copy_function=shutil.copyfile)
    shutil.rmtree(base_directory)
    with pytest.raises(InputError, match=r"local model base, which is not found.*s3msd\.json"):
        s3msd.load(EXPORT_DIRECTORY)

    metadata_path = EXPORT_DIRECTORY / "s3msd.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["model"]["name"] = "moved"
    metadata_path.write_text(json.dumps(metadata))
    (moved_directory / "notes.json").write_text("{}")
    s3msd.load(EXPORT_DIRECTORY)

    weights_path = moved_directory / "model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(weights_path).items()}, weights_path)
    with pytest.raises(InputError, match="trained on other files of moved"):
        s3msd.load(EXPORT_DIRECTORY)


def test_repeated_export_backs_up_edited_metadata(tiny_model):
    export_new_adapter(tiny_model())
    link_target = EXPORT_DIRECTORY.rename("link-target").absolute()
    EXPORT_DIRECTORY.symlink_to(link_target)
    (EXPORT_DIRECTORY / "s3msd.json").write_text("edited")
    export_new_adapter(tiny_model())
    assert [path.read_text() for path in EXPORT_DIRECTORY.glob("edited-*")] == ["edited"]
    assert not (EXPORT_DIRECTORY / "README.new.md").exists()
    s3msd.load(EXPORT_DIRECTORY)
