"""The plug-in examples in docs/contributing.md, and adapter reuse between methods."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

from s3msd import guards
from s3msd.config.paths import RunPaths
from s3msd.perturb.focusing_set import perturb
from s3msd.pipeline.preflight import validate_method_plugins
from s3msd.pipeline.training_stage import train_and_save
from s3msd.training.objective import Objective
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image
from s3msd.utils.plugins import hash_plugin_code, resolve_plugin
from support.factories import ROOT, build_config, extract_doc_example, make_response
from support.project import FINAL_STAGES

CONTRIBUTING_PAGE = (ROOT / "docs/contributing.md").read_text()
PROFILE = YAML(typ="safe").load(re.search(r"```yaml\n(.*?)```", CONTRIBUTING_PAGE, re.DOTALL)[1])
LOSS_SOURCE = extract_doc_example("contributing.md", "Add a loss")


def write_plugin(text, root=Path()):
    """Write `text` to ideas/mine.py and return a method config that uses it."""
    (root / "ideas").mkdir(exist_ok=True)
    (root / "ideas/mine.py").write_text(text)
    return {"code": "ideas/mine.py", "losses": {"self_training": 1, "focusing": 1}}


def test_doc_loss_reads_custom_view_and_option(load_vlm, posts, make_examples):
    write_plugin(LOSS_SOURCE)
    vlm, params = load_vlm(
        methods={"mine": PROFILE["methods"]["mine"] | {"options": {"margin": 9}}}
    )
    validate_method_plugins(params)
    objective = Objective(vlm, params.get_method_settings("mine"), posts)
    example = make_examples(params)[0]
    assert 'Caption: ""' in objective.render_transcript(example, "no_caption")
    with_caption = objective.compute_log_probs(example, "clean").answer.sum()
    without_caption = objective.compute_log_probs(example, "no_caption").answer.sum()
    expected = float(9 - (with_caption - without_caption))
    [metrics] = objective([example])[1]
    assert metrics["needs_caption"].item() == pytest.approx(expected, abs=1e-4)


def test_doc_filter_combines_with_built_in_filter(posts):
    method = write_plugin(
        extract_doc_example("contributing.md", "Add a filter on the self-training set")
    )
    method["guards"] = {"filters": ["confident", "finished"]}
    confident, finished = guards.get_filters(
        build_config(methods={"m": method}).get_method_settings("m")
    )
    log_odds = zip(posts, [-2, 2, -1, 1, -3], strict=False)
    correct = {
        post.id: make_response(post.id, post.label, log_odds=value) for post, value in log_odds
    }
    correct["p4"] = replace(correct["p4"], cut=(0,))
    posts_by_id = {post.id: post for post in posts}
    assert list(guards.apply_filters(correct, posts_by_id, [confident])) == ["p0", "p1", "p4"]
    assert list(guards.apply_filters(correct, posts_by_id, [confident, finished])) == ["p0", "p1"]


def test_doc_perturbation_creates_rejected_image(tiny_model, posts, make_examples):
    method = write_plugin(extract_doc_example("contributing.md", "Add a perturbation"))
    method["focus"] = {"perturbation": "upside_down"}
    params = build_config(model=tiny_model(), methods={"m": method})
    [example] = perturb(posts, params.get_method_settings("m"), 1, make_examples(params)[2:3])
    perturbed_pixels = np.array(load_image(example.noised.picture))
    assert (perturbed_pixels == np.array(load_image(posts[2].picture))[::-1, ::-1]).all()


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        (
            LOSS_SOURCE.replace('"clean", "no_caption"', '"no_text"'),
            "ideas/mine.py",
            "view: 'no_text'",
        ),
        (LOSS_SOURCE, None, "needs_caption.*a file that the method names"),
        (LOSS_SOURCE, "ideas/other.py", "ideas/other.py does not exist"),
        (re.sub("@term.*", "", LOSS_SOURCE), "ideas/mine.py", "define it in ideas/mine.py"),
    ],
    ids=["view", "no file", "missing file", "no decorator"],
)
def test_check_names_rejects_undefined_plugin(text, code, message):
    write_plugin(text)
    params = build_config(methods={"mine": PROFILE["methods"]["mine"] | {"code": code}})
    with pytest.raises(InputError, match=rf"methods\.mine\..*{message}"):
        validate_method_plugins(params)


def test_train_and_save_reuses_only_identical_training(load_vlm, posts, make_examples, capsys):
    _, params = load_vlm(compute={"trackers": []})
    paths = RunPaths("shared")

    def is_copied(method, examples, seed=0):
        settings = params.get_method_settings(method)
        train_and_save(params, paths, (method, seed, 1), settings, posts, examples)
        return "is copied" in capsys.readouterr().out

    unambiguous = make_examples(params)[:2]
    assert [is_copied(method, unambiguous) for method in ("s3", "star")] == [False, True]
    for file in ("adapter/adapter_model.safetensors", "losses.csv"):
        assert len({path.read_bytes() for path in paths.root.glob(f"*/seed0/iter1/{file}")}) == 1
    assert not is_copied("star", unambiguous, seed=1)
    assert [is_copied(method, make_examples(params)) for method in ("s3", "star")] == [False, False]
    assert not is_copied("text-dpo", unambiguous)  # The cached adapter was overwritten.


@pytest.mark.slow
def test_plugin_reruns_and_fails_independently(project):
    write_plugin(LOSS_SOURCE, project.root)
    rows = [{"method": method, "seed": 0} for method in ("s3", "mine")]
    project.edit(methods=PROFILE["methods"], runs={"iterated": rows})
    new_stages = [f"first_{stage}@run1-iteration0" for stage in ("perturb", "train", "evaluate")]
    assert project.repro() == sorted(["check", *new_stages, *FINAL_STAGES])
    run_directory = project.root / "runs/tiny"
    assert pd.read_csv(run_directory / "mine/seed0/iter1/losses.csv")["needs_caption"].notna().any()
    assert "no_caption" in (run_directory / "notebooks/04_train-mine-seed0-iter1.ipynb").read_text()

    project.replace("ideas/mine.py", "return torch.relu", "return torch.nan * torch.relu")
    project.edit(runs={"iterated": [*rows, {"method": "star", "seed": 0}]})
    output = project.run("python", "-m", "s3msd.tasks", "repro", expect_failure=True)
    assert "s3, seed 0" not in output
    assert output.index("== Train: mine") < output.index("== Evaluate: star")
    assert re.search(r"== Train: mine, seed 0, iteration 1\nTraining stopped.* nan.*\n$", output)


@pytest.fixture
def custom_modules(monkeypatch):
    """Helper modules in the current directory, which is importable, as it is in a kernel."""
    monkeypatch.syspath_prepend(Path.cwd())
    Path("ideas/nested").mkdir(parents=True)
    Path("ideas/nested/__init__.py").write_text("from .constants import FACTOR")
    Path("ideas/nested/constants.py").write_text("FACTOR = 1")
    Path("ideas/helper.py").write_text("from ideas.nested import FACTOR")
    yield
    for name in [name for name in sys.modules if name.split(".")[0] == "ideas"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "source",
    [
        "from ideas.helper import FACTOR",
        "from .helper import FACTOR",
        "import ideas.helper\nFACTOR = ideas.helper.FACTOR",
    ],
)
def test_edited_helper_changes_hash_and_is_reloaded(custom_modules, source):
    file = write_plugin(source)["code"]
    previous_hash = hash_plugin_code(file)
    assert resolve_plugin("FACTOR", {"other": 0}, file, "key") == 1
    Path("ideas/nested/constants.py").write_text("FACTOR = 1  # A comment.")
    assert hash_plugin_code(file) == previous_hash
    Path("ideas/nested/constants.py").write_text("FACTOR = 50")
    assert hash_plugin_code(file) != previous_hash
    assert resolve_plugin("FACTOR", {"other": 0}, file, "key") == 50


def test_dynamic_helper_import_is_rejected(custom_modules):
    file = write_plugin("FACTOR = __import__('ideas.helper').helper.FACTOR")["code"]
    for _ in range(2):
        with pytest.raises(InputError, match="would rerun nothing"):
            resolve_plugin("FACTOR", {"other": 0}, file, "key")
