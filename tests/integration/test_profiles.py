"""The profiles. Some run through the notebooks, with a tiny model and dataset."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from nltk import word_tokenize

import s3msd
from s3msd.config.loading import validate_params
from s3msd.config.runs import ALWAYS_REPORTED
from s3msd.evaluation.prediction_files import read_predictions
from s3msd.pipeline.preflight import check_prompt, validate_method_plugins
from s3msd.pipeline.profiles import find_profiles, generate_pipeline, merge_configs, read_profile
from s3msd.pipeline.publish import SHARED_SETTINGS, read_report_config
from s3msd.records import read_posts
from s3msd.training_sets import read_examples
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image
from support import tiny_models
from support.factories import (
    DEFAULTS,
    PROFILES,
    ROOT,
    build_config,
    load_profile_values,
    skip_without_nltk_data,
)
from support.project import Project

MODEL_TYPES = {"llava": "llava", "Qwen2-": "qwen2_vl", "Qwen2.5": "qwen2_5_vl", "blip2": "blip2"}
# The smallest set that covers every detector, run type and prompt style.
END_TO_END_PROFILES = [
    "paper-metaphor",
    "paper-more",
    "paper",
    "tweets",
    "tweets-explained",
    "sarcnet",
    "scenes-all",
]


@pytest.mark.parametrize("profile", sorted(PROFILES))
def test_profile_drops_overlap_and_passes_preflight(profile):
    params = validate_params(load_profile_values(profile), profile)
    assert params.data.drop_overlap
    validate_method_plugins(params)
    check_prompt(params)


@pytest.mark.parametrize(
    "overrides",
    [
        {"prompt": DEFAULTS["prompt"]},
        {"prompt": {"direct": DEFAULTS["prompt"]["direct"]}, "runs": DEFAULTS["runs"]},
    ],
)
def test_check_prompt_rejects_scenes_prompt_on_other_data(overrides):
    check_prompt(build_config(**overrides))
    with pytest.raises(InputError, match=r"built-in drawings.*`extends: photos`"):
        check_prompt(build_config(data={"path": "data/mine"}, **overrides))


def test_where_present_applies_only_if_directory_exists():
    Path("a.yaml").write_text("{task: a, where_present: {extra: {task: b}}}")
    assert read_profile("a", find_profiles(Path())) == [{"task": "a"}]
    Path("extra").mkdir()
    assert read_profile("a", find_profiles(Path())) == [{"task": "a"}, {"task": "b"}]
    Path("a.yaml").write_text("where_present: [extra]")
    with pytest.raises(InputError, match=r"where_present: in a\.yaml"):
        read_profile("a", find_profiles(Path()))


@pytest.mark.parametrize(
    ("run_type", "method", "overrides"),
    [
        ("matched", {"losses": {"labels": 1, "calibration": 1}, "explains": False}, {}),
        ("matched", {"losses": {"labels": 1, "explanation": 1}, "explains": False}, {}),
        ("verified", {"losses": {"text_dpo": 1, "self_training": 1}}, {}),
        ("verified", {"losses": {"text_dpo": 1, "focusing": 1}}, {}),
        ("iterated", {"losses": {"self_training": 1, "calibration": 1}}, {"later_iterations": []}),
    ],
)
def test_check_names_rejects_inapplicable_loss(run_type, method, overrides):
    runs = {"iterated": [{"method": "star", "seed": 0}]}
    row = {"method": "mine", "seed": 0} | ({} if run_type == "iterated" else {"of": "star"})
    runs[run_type] = [*runs.get(run_type, []), row]
    params = build_config(
        methods={"mine": method}, runs=runs, export={"method": "star"}, **overrides
    )
    with pytest.raises(
        InputError, match=rf"mine\.losses\.{[*method['losses']][-1]}: it applies to no"
    ):
        validate_method_plugins(params)


@pytest.mark.slow
def test_run_fails_if_loss_has_no_examples(tiny_model, tmp_path):
    project = Project.create(tmp_path / "project", tiny_model())
    table = pd.read_csv(file := project.root / "data/mine/posts.csv")
    table.drop(columns="boxes").to_csv(file, index=False)
    detector = str(tiny_models.build_detector(tmp_path / "detector"))
    project.edit(focus={"detector": "local", "local_model": detector, "min_score": 1})
    with pytest.raises(InputError, match=r"losses\.focusing: it applies to no post"):
        project.run_in_process()


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("results/*/run.json")), ids=lambda p: p.parent.name
)
def test_published_result_matches_profile_settings(path):
    metadata = json.loads(path.read_text())
    published = read_report_config(metadata)
    # `where_present` checks that these directories exist.
    for directory in filter(None, (published.data.shift, published.data.references)):
        Path(directory).mkdir(parents=True)
    values = load_profile_values(published.name) if published.name in PROFILES else DEFAULTS
    current = validate_params(values, "")
    for key in SHARED_SETTINGS:
        assert getattr(current, key) == getattr(published, key), key
    for method in {run.rpartition("-seed")[0] for run in metadata["runs"]}:
        assert current.methods[method] == published.methods[method]


@pytest.mark.slow
@pytest.mark.parametrize("profile", sorted(PROFILES))
def test_profile_pipeline_produces_all_dependencies(profile, tmp_path):
    project = Project.create(tmp_path, {})
    shutil.copy(ROOT / "params.yaml", ".")
    file = generate_pipeline(profile) / "dvc.yaml"
    stages = project.list_stages(file)
    outputs = [Path(out.fs_path) for stage in stages for out in stage.outs]
    dependencies = {Path(dep.fs_path) for stage in stages for dep in stage.deps}
    assert len(dependencies) > 10
    for path in (path for path in dependencies if not path.exists()):
        assert any(path.is_relative_to(out) or out.is_relative_to(path) for out in outputs), path


@pytest.mark.slow
def test_report_includes_method_variants(tiny_model, tmp_path):
    project = Project.create(tmp_path / "project", tiny_model() | {"quantisation": "nf4"})
    method_config = {"focus": {"perturbation": "mask"}, "guards": {"filters": ["finished"]}}
    # A random-weight model finishes no reply, so the self-training set is empty.
    method_config["losses"] = {"calibration": 1, "focusing": 1}
    description, *choices = DEFAULTS["prompt"]["turns"]
    project.edit(
        prompt={"turns": [description | {"fixed": False}, *choices]},
        methods={"masked": method_config},
        runs={"iterated": [{"method": method, "seed": 0} for method in ("s3", "masked")]},
        train={"epochs": 1},
    )
    project.run_in_process()

    run_directory = project.root / "runs/tiny"
    for method, is_masked in (("s3", False), ("masked", True)):
        examples = read_examples(run_directory / method / "seed0/iter1/sets/examples.jsonl")
        image_path = next(example.noised.picture for example in examples if example.noised)
        image = load_image(project.root / image_path)
        assert (image.crop((20, 20, 30, 30)).getcolors() == [(100, (128,) * 3)]) == is_masked
        assert any(example.kept and example.right.cut for example in examples) != is_masked
    assert "(masked) " in (run_directory / "report/tables/table-2.md").read_text()

    # The export keeps the nf4 quantization.
    row = s3msd.answers(run_directory).query("method == 's3' and iteration == 1").iloc[0]
    prediction = s3msd.load(project.root / "models/tiny").predict(row["picture"], row["caption"])
    assert prediction.probability == pytest.approx(row["probability"], abs=1e-4)


@pytest.mark.slow
def test_export_supports_label_only_model(exported_project, tmp_path):
    project = exported_project.copy(tmp_path / "project")
    runs = {"matched": DEFAULTS["runs"]["matched"]}
    project.edit(runs=runs, export={"method": "label-only"})
    for stage_filter in ("matched", "gather", "report", "export", "try_your_own"):
        project.run_in_process(only=stage_filter)

    row = s3msd.answers(project.root / "runs/tiny").query("method == 'label-only'").iloc[0]
    prediction = s3msd.load(project.root / "models/tiny").predict(row["picture"], row["caption"])
    assert prediction.probability == pytest.approx(row["probability"], abs=1e-4)
    assert prediction.explanation == ""
    assert "It gives no explanation." in (project.root / "models/tiny/README.md").read_text()


def test_read_profile_rejects_cyclic_extends():
    Path("a.yaml").write_text("extends: b")
    Path("b.yaml").write_text("extends: a")
    with pytest.raises(InputError, match=r"extends: in b\.yaml"):
        read_profile("a", find_profiles(Path()))


@pytest.mark.slow
@pytest.mark.parametrize("profile", END_TO_END_PROFILES)
def test_profile_produces_report_and_model(profile, tiny_model, cloud_vision_server, tmp_path):
    values = load_profile_values(profile)
    if values["focus"]["entities"] == "syntax" or values["runs"]["explained"]:
        skip_without_nltk_data()
    model_name = values["model"]["name"]
    model_type = next((value for key, value in MODEL_TYPES.items() if key in model_name), "smolvlm")
    project = Project.create(tmp_path / "project", tiny_model())
    is_single_class = profile == "paper-more"
    table_path = project.root / "data/mine/posts.csv"
    if is_single_class:
        pd.read_csv(table_path).assign(label=1).to_csv(table_path, index=False)
    explained = pd.read_csv(table_path).assign(split=["train"] * 30 + ["valid"] * 4 + ["test"] * 6)
    explained.to_csv(table_path.with_name("explained.csv"), index=False)
    runs = {
        run_type: [row for row in rows if row["seed"] == 0]
        for run_type, rows in values["runs"].items()
    }
    turns = [
        turn if "choices" in turn else turn | {"max_tokens": 4}
        for turn in values["prompt"]["turns"]
    ]
    encoder = {"encoder": tiny_models.build_clip_encoder("clip", tmp_path / "clip")}
    overrides = {
        "methods": {"multi-view": encoder, "retrieval": encoder}
        | {"caption-only": {"description": {"max_tokens": 4}}},
        "model": tiny_model(model_type),
        "data": {"path": "data/mine/posts.csv", "pilot": 8}
        | {"shift": values["data"]["shift"] and "data/mine/other.csv"}
        | {"references": values["data"]["references"] and "data/mine/explained.csv"},
        "prompt": {"turns": turns, "direct": "{caption}"},
        # A random-weight model favors one class and generates no words, which the guards reject.
        "guards": {"min_class_share": 0, "max_alike": 1, "centre": True},
        "focus": {
            "cloud_endpoint": cloud_vision_server.url,
            "local_model": str(tiny_models.build_detector(tmp_path / "detector")),
        },
        "experiments": {"bertscore_model": str(tiny_models.build_text_encoder(tmp_path / "bert"))}
        | {"bertscore_layer": 1},
        # The profile's launcher needs GPUs. test_distributed.py covers launchers.
        "compute": {"launcher": None},
        "seeds": values["seeds"][:1],
        "runs": runs,
        "later_iterations": values["later_iterations"][:1],
    }
    (project.root / "profiles/small.yaml").write_text(json.dumps(merge_configs(values, overrides)))
    project.run_in_process("small")

    report = project.root / "runs/small/report"
    table = pd.read_csv(report / f"tables/{'references' if is_single_class else 'main'}.csv")
    trained_methods = [
        row["method"] for run_type in ("iterated", "matched", "explained") for row in runs[run_type]
    ]
    trained_methods += [f"{row['method']}-k{k}" for row in runs["verified"] for k in (3, 5)]
    assert set(table["method"]) - set(ALWAYS_REPORTED) == set(trained_methods)
    metadata = json.loads((project.root / "models/small/s3msd.json").read_text())
    assert metadata["task"] == values["task"]
    assert metadata["saw_references"] == bool(runs["explained"])
    assert bool(cloud_vision_server.request_log) == (values["focus"]["detector"] == "cloud-vision")

    score_files = [
        report / "scores.csv",
        report / "metrics.json",
        project.root / "models/small/README.md",
    ]
    assert ["f1" in path.read_text().lower() for path in score_files] == [not is_single_class] * 3
    assert (report / "figures/f1.png").exists() != is_single_class

    if values["data"]["references"]:
        posts = read_posts(project.root / "runs/small/data/evaluation.jsonl")
        references = read_posts(project.root / "runs/small/data/references.jsonl")
        assert {post.digest for post in posts}.isdisjoint(post.digest for post in references)
        card = (project.root / "models/small/README.md").read_text()
        assert f"also learned {len(references)} explanations" in card
        assert "written **after** its answer" in card
        expected = read_predictions(project.root / "runs/small/predictions/joint-seed0-iter1.jsonl")
        post = next(post for post in posts if post.id == expected["id"][0])
        prediction = s3msd.load(project.root / "models/small").predict(
            project.root / post.picture, post.text
        )
        assert (prediction.label, prediction.explanation) == (
            expected["prediction"][0],
            expected["explanation"][0],
        )

        # Its explanations are scored on the sarcastic test posts of `data.references`.
        scores = pd.read_csv(report / "findings/references/joint-seed0.csv")
        scores = scores[scores["split"] == "test"].groupby("writer")
        assert scores.size().to_dict() == {"caption": 3, "trained": 3}
        model = s3msd.load(project.root / "models/small")
        rows = explained[35::2].itertuples()
        data_directory = project.root / "data/mine"
        texts = [model.predict(data_directory / row.image, row.text).explanation for row in rows]
        word_counts = [len(word_tokenize(text.lower(), preserve_line=True)) for text in texts]
        assert scores.get_group("trained")["length"].tolist() == word_counts

    def count_steps(method):
        logs = project.root.glob(f"runs/small/{method}/seed0/iter*/losses.csv")
        return sum(len(pd.read_csv(log)) for log in logs)

    for row in runs["matched"]:
        assert count_steps(row["method"]) > 0
        assert row["method"] == "multi-view" or count_steps(row["method"]) == count_steps(row["of"])
        log = pd.read_csv(project.root / f"runs/small/{row['method']}/seed0/iter1/losses.csv")
        assert ("focusing" in log) == ("focusing" in values["methods"][row["method"]]["losses"])
    if values["later_iterations"] and runs["iterated"]:
        predictions = pd.read_csv(report / "predictions/s3-seed0.csv")
        splits_by_iteration = predictions.groupby("iteration")["split"]
        assert ["test" in set(splits) for _, splits in splits_by_iteration] == [True, False, True]
    for row in runs["probed"]:
        assert row["method"] in (report / "tables/probes.md").read_text()
        assert row["method"] in (report / "tables/explanations.md").read_text()
