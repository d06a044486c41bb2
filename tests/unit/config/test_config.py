import re
import shutil
from pathlib import Path

import pytest

from s3msd.config.loading import load_params, validate_params
from s3msd.config.pipeline import PipelineConfig
from s3msd.config.settings import Settings
from s3msd.pipeline.preflight import validate_method_plugins
from s3msd.pipeline.profiles import generate_pipeline
from s3msd.records import read_responses
from s3msd.utils.errors import InputError
from support.factories import DEFAULTS, ROOT, build_config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"train": {"learning_rat": 1e-4}},
            "train.learning_rat: unknown key; did you mean learning_rate",
        ),
        ({"trian": {}}, "trian: unknown key; did you mean train"),
        ({"train": {"learning_rate": -1}}, "train.learning_rate: Input should be greater than 0"),
        ({"train": {"epochs": 1.5}}, "train.epochs"),
        ({"focus": {"sigma": float("nan")}}, "focus.sigma"),
        ({"focus": {"detector": "yolo"}}, "focus.detector"),
        ({"guards": {"centre": "maybe"}}, "guards.centre"),
        ({"data": {"columns": {"txt": "body"}}}, "data.columns.txt"),
        ({"name": "../elsewhere"}, "name"),
        ({"prompt": {"turns": [{"ask": "Hm?", "start": "", "max_tokens": 5}]}}, "{caption}"),
        ({"evaluate": {"splits": ["test"]}}, "evaluate.splits"),
        ({"methods": {"idle": {"losses": {"focusing": 0}}}}, "methods.idle"),
        ({"runs": {"iterated": [{"method": "s4", "seed": 0}]}}, "runs.iterated.0.method"),
        ({"runs": {"iterated": [{"method": "s3", "seed": 7}]}}, "add 7 to `seeds`"),
        ({"seeds": [0, 0]}, "seeds"),
        ({"iterations": 5}, "iterations: only a profile"),
        ({"runs": {"iterated": [{"method": "s3"}]}}, "seed: missing; only in a profile"),
        ({"methods": {"s3": {"focus": {"sigma": -1}}}}, "methods.s3.focus.sigma: Input should"),
        ({"methods": {"s3": {"guards": {"balanse": True}}}}, "methods.s3.guards.balanse: unknown"),
        ({"methods": {"s3": {"guards": {"centre": False}}}}, "centre applies to the first"),
        (
            {"later_iterations": [{"k": 3, "prev": 2}]},
            "later_iterations.0: must be {k: 2, prev: 1}",
        ),
    ],
)
def test_validate_params_reports_invalid_key(changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_config(**changes)


@pytest.fixture
def project():
    for name in ("params.yaml", "dvc.yaml"):
        shutil.copy(ROOT / name, name)
    shutil.copytree(ROOT / "profiles", "profiles")


def edit_params(pattern, replacement):
    text = Path("params.yaml").read_text()
    Path("params.yaml").write_text(re.sub(pattern, replacement, text, count=1))


def test_load_params_parses_scientific_notation(project):
    edit_params(r"learning_rate: \S+", "learning_rate: 3e-5")
    assert load_params().train.learning_rate == 0.00003


def test_load_params_rejects_duplicate_key(project):
    edit_params("  epochs:", "  epochs: 9\n  epochs:")
    with pytest.raises(InputError, match="epochs"):
        load_params()


def test_profile_overrides_params_without_modifying_file(project):
    edit_params(r"lora_rank: \d+", "lora_rank: 3")
    original = Path("params.yaml").read_bytes()
    params = load_params(generate_pipeline("tweets") / "params.yaml")
    assert (params.name, params.data.path, params.train.lora_rank) == ("tweets", "data/tweets", 3)
    assert Path("params.yaml").read_bytes() == original
    assert generate_pipeline("scenes") == generate_pipeline(None) == Path()


def test_profile_expands_iterations_and_seeds(project):
    Path("profiles/parent.yaml").write_text(
        "iterations: 5\nseeds: [0, 1, 2]\nruns: {iterated: [{method: s3}, {method: star}]}"
    )
    Path("profiles/child.yaml").write_text("{extends: parent, seeds: [4], iterations: 1}")
    parent = load_params(generate_pipeline("parent") / "params.yaml")
    child = load_params(generate_pipeline("child") / "params.yaml")
    assert [(run.method, run.seed) for run in parent.runs.iterated] == [
        (method, seed) for method in ("s3", "star") for seed in (0, 1, 2)
    ]
    assert [run.seed for run in child.runs.trained] == [4, 4]
    assert (len(parent.iterations), len(child.iterations)) == (5, 1)
    Path("profiles/none.yaml").write_text("iterations: 0")
    with pytest.raises(InputError, match=r"iterations: in profiles/none\.yaml"):
        generate_pipeline("none")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"focus": {"perturbation": "blurr"}}, "'blurr' is not one of: noise, blur, mask"),
        ({"methods": {"s3": {"guards": {"filters": ["x"]}}}}, "guards.filters: 'x' is not"),
    ],
)
def test_preflight_rejects_unknown_perturbation_or_filter(changes, message):
    with pytest.raises(InputError, match=message):
        validate_method_plugins(build_config(**changes))


def test_unknown_profile_error_lists_profiles(project):
    with pytest.raises(InputError, match=r"profiles/twets\.yaml.*scenes, .*tweets"):
        generate_pipeline("twets")


def test_parameter_docs_cover_all_keys():
    sections = re.split(r"(?m)^## ", (ROOT / "docs/parameters.md").read_text())
    for group, field in PipelineConfig.model_fields.items():
        for key in getattr(field.annotation, "model_fields", []) if group != "runs" else []:
            [section] = [text for text in sections if f"`{group}`" in text.partition("\n")[0]]
            documented_keys = " ".join(re.findall(r"(?m)^\| (.*?) \|", section))
            assert re.search(rf"`({group}\.)?{key}`", documented_keys), f"{group}.{key}"


def test_validate_params_defaults_omitted_key():
    guards = {key: value for key, value in DEFAULTS["guards"].items() if key != "fit_label"}
    assert validate_params(DEFAULTS | {"guards": guards}, "").guards == Settings().guards


@pytest.mark.parametrize("compute", [{"trackers": ["dvclive"]}, {"launcher": "torchrun"}])
def test_settings_rejects_pipeline_only_keys(compute):
    with pytest.raises(ValueError, match="works in the pipeline only"):
        Settings(compute=compute)
    assert build_config(compute=compute).get_method_settings("s3").compute == Settings().compute


def test_errors_name_unknown_method_and_missing_file():
    with pytest.raises(InputError, match=r"no method 'S3'\. Use one of: s3, star"):
        build_config().get_method_settings("S3")
    with pytest.raises(InputError, match=r"^absent\.jsonl does not exist yet"):
        read_responses(Path("absent.jsonl"))
