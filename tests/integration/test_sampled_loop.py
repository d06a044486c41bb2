"""The paper's loop: sampled explanations, per-method settings, and their report tables."""

import pandas as pd
import pytest

from s3msd.config.loading import validate_params
from s3msd.config.settings import Settings
from s3msd.records import Post, Response, read_responses
from s3msd.training_sets import training_sets
from s3msd.utils.errors import InputError
from support.factories import (
    FREE_FORM,
    build_config,
    import_notebook_definitions,
    load_profile_values,
)
from support.project import Project

POSTS = [Post(str(index), "train", "", index % 2, "") for index in range(20)]


def build_examples(explanations, **overrides):
    history = [
        Response(post.id, 1, 0, (f"The picture shows {post.id} cats.", explanation), 0, post.label)
        for post, explanation in zip(POSTS, explanations, strict=True)
    ]
    return training_sets(POSTS, Settings(**overrides), 1, history)


def get_sample_indices(history, iteration):
    return {response.sample for response in history if response.iteration == iteration}


@pytest.mark.parametrize(
    ("explanations", "message"),
    [
        (["Yes.", "No."] * 10, "20 have one word at most.*Ask for a reason"),
        ([f"The writer feels {index}." for index in range(20)], "20 have one word at most"),
        (["The writer feels very happy.", "The writer feels so sad!"] * 10, "18 repeat.*temper"),
    ],
)
def test_explanation_collapse_raises_unless_allowed(explanations, message):
    with pytest.raises(InputError, match=message):
        build_examples(explanations)
    assert len(build_examples(explanations, guards={"max_alike": 1})) == 20


def test_explanation_collapse_threshold_is_half():
    distinct = [f"The writer feels sad about {index}." for index in range(10)]
    assert len(build_examples(distinct + ["Yes."] * 10)) == 20
    with pytest.raises(InputError, match="Explanation collapse"):
        build_examples(distinct[1:] + ["Yes."] * 11)


@pytest.mark.parametrize("profile", ["paper", "paper-metaphor", "paper-qwen2", "llava-16gb"])
def test_paper_profiles_sample_explanation_before_answer(profile):
    settings = validate_params(load_profile_values(profile), profile).get_method_settings("s3")
    assert settings.guards.sample
    assert settings.prompt.has_sampled_explanation
    assert not settings.prompt.answer_first


def test_paper_profile_defines_star_and_ablations():
    params = validate_params(load_profile_values("paper"), "paper")
    s3, star = params.get_method_settings("s3"), params.get_method_settings("star")
    assert (star.bootstrap.rationalise, star.train.restart) == (True, True)
    assert (s3.bootstrap.rationalise, s3.train.restart) == (False, False)
    for method, loss in [
        ("no-self-training", "self_training"),
        ("no-self-calibrating", "calibration"),
        ("no-self-focusing", "focusing"),
    ]:
        losses = {name: weight for name, weight in s3.losses.items() if name != loss}
        assert params.get_method_settings(method) == s3.model_copy(update={"losses": losses})


def test_method_train_overrides_inherited_learning_rate():
    params = build_config(methods={"label-only": {"train": {"learning_rate": 0.5}}})
    assert params.get_method_settings("label-only").train.learning_rate == 0.5
    with pytest.raises(InputError, match=r"methods\.star\.bootstrap\.sample: unknown key"):
        build_config(methods={"star": {"bootstrap": {"sample": 2}}})


def test_loop_table_matches_manual_values():
    train = pd.DataFrame(
        {"kept": [1, 1, 1, 0], "ambiguous": [1, 0, 0, 0], "yes": [1, 1, 0, 0]}
        | {"words": [2, 4, 6, 8], "copied": [0, 0, 0.2, 1], "reason": [0, 0, 0, 1]}
    ).assign(method="s3", split="train", iteration=1, seed=0)
    valid = train.assign(split="valid", kept=None, ambiguous=None, changed=[1, 0, None, None])
    other_seed = train.assign(seed=1, kept=0, reason=[0, 1, 2, 3])
    rows = pd.concat([train, other_seed, valid]).astype({"kept": float, "ambiguous": float})
    table = (
        import_notebook_definitions("07_report")
        .build_loop_table(rows)
        .set_index("split")
        .iloc[:, 2:]
        .fillna(-1)
    )
    assert table.loc["train"].tolist() == [37.5, 25, 50, 5, 75, 30, -1]
    assert table.loc["valid"].tolist() == [-1, -1, 50, 5, 50, 30, 50]


@pytest.mark.slow
def test_sampled_run_trains_star_and_verifier(tiny_model, tmp_path):
    project = Project.create(tmp_path / "project", tiny_model())
    star = {"bootstrap": {"samples": 3, "rationalise": True}, "train": {"restart": True}}
    # With a near-zero learning rate, the verifier must score every candidate near 0.
    verifier = {"train": {"learning_rate": 1e-12, "epochs": 1}}
    project.edit(
        prompt=FREE_FORM,
        bootstrap={"samples": 1},
        train={"epochs": 1},
        methods={"star": star, "v-star": verifier},
        runs={
            "iterated": [{"method": method, "seed": 0} for method in ("s3", "star")],
            "verified": [{"method": "v-star", "seed": 0, "of": "star"}],
        },
        later_iterations=[{"k": 2, "prev": 1}],
    )
    project.run_in_process()
    run_directory = project.root / "runs/tiny"

    s3_history, star_history = (
        read_responses(run_directory / method / "seed0/iter2/sets/history.jsonl")
        for method in ("s3", "star")
    )
    for iteration in (1, 2):
        assert get_sample_indices(s3_history, iteration) == {0}
        assert get_sample_indices(star_history, iteration) >= {0, 1, 2}
    assert any(response.sample == 3 for response in star_history)

    unhinted = pd.DataFrame(star_history).query("sample < 3")
    pair_count = (unhinted.groupby("id")["answer"].nunique() == 2).sum()
    assert len(pd.read_csv(run_directory / "v-star/seed0/iter1/losses.csv")) == -(-pair_count // 2)
    candidates = pd.read_json(
        run_directory / "predictions/v-star-seed0-candidates.jsonl", lines=True
    )[1:]
    assert candidates["explanation"].str.len().nunique() > 1
    assert candidates["score"].abs().max() < 1e-3

    loop = pd.read_csv(run_directory / "report/findings/loop/s3-seed0.csv")
    assert set(loop.select_dtypes(exclude="number")) == {"split", "id"}
    first_iteration = loop.query("iteration == 1 and split == 'train'")
    assert 0 < first_iteration["kept"].sum() < len(first_iteration)
    assert not first_iteration["ambiguous"].any()
    assert loop.query("iteration == 2")["ambiguous"].any()
    table = pd.read_csv(run_directory / "report/tables/loop.csv")
    assert len(table) == 8
    assert table.query("split == 'valid'")["answer changes"].notna().all()
