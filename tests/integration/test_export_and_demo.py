"""Sharing a run: `s3msd.answers`, loading from the Hub, the demo, and the model card."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import s3msd
from s3msd.config.loading import validate_params
from s3msd.model.lora import create_adapter, save_adapter
from s3msd.model.vlm import VLM
from s3msd.pipeline.profiles import merge_configs
from s3msd.utils.errors import InputError
from support.factories import (
    ROOT,
    extract_doc_example,
    import_notebook_definitions,
    load_profile_values,
)

pytestmark = pytest.mark.xdist_group("exported")  # Only one worker builds the model.

# Each prediction takes at least 2 seconds, and the caption "crash" raises ZeroDivisionError.
SLOW_DEMO_SCRIPT = """
import time
from s3msd.cli import main
from s3msd.predictor import Predictor
compute_attention = Predictor.compute_attention
Predictor.compute_attention = lambda *args: time.sleep(2) or compute_attention(*args)
Predictor.check_caption = lambda _, text: 1 / (text != "crash")
main()
"""


def test_load_resolves_hub_name_and_revision(exported_model, evaluation_table, monkeypatch):
    downloads = []

    def mock_snapshot_download(name, revision, local_files_only=False, **_):
        downloads.append((name, revision, local_files_only))
        return exported_model

    monkeypatch.setattr("s3msd.utils.hub.snapshot_download", mock_snapshot_download)
    prediction = s3msd.load("owner/sarcasm@v1").predict(
        evaluation_table["image"][0], evaluation_table["text"][0]
    )
    assert prediction.probability == pytest.approx(evaluation_table["probability"][0], abs=1e-5)
    with pytest.raises(InputError, match="models/absent has no"):
        s3msd.load("models/absent")
    assert downloads == [("owner/sarcasm", "v1", False)]


def test_answers_joins_posts_and_is_not_published(exported_project, evaluation_table):
    table = s3msd.answers(exported_project.root / "runs/tiny")
    assert set(table["method"]) == {"s3", "zero-shot", "text-only"}
    joined = table.query("method == 's3' and iteration == 1").merge(
        evaluation_table, on=["split", "id"]
    )
    assert len(joined) == len(evaluation_table)
    assert list(joined["explanation_x"]) == list(joined["explanation_y"])
    assert list(joined["caption"]) == list(joined["text"])
    assert list(map(Path, joined["picture"])) == list(joined["image"])
    assert list(joined["right"]) == list(joined["prediction_y"] == joined["label_y"])
    assert list(exported_project.root.glob("runs/**/*.html")) == [
        exported_project.root / "runs/tiny/posts.html"
    ]
    with pytest.raises(InputError, match="Name a finished run"):
        s3msd.answers("runs/absent")


@pytest.mark.slow
def test_demo_answers_current_post_and_deletes_uploads(
    exported_model, evaluation_table, browser, tmp_path
):
    from playwright.sync_api import expect

    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    demo = subprocess.Popen(
        [sys.executable, "-c", SLOW_DEMO_SCRIPT, "demo", exported_model],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        stdout=subprocess.PIPE,
        text=True,
    )
    post, other_post = evaluation_table.iloc[:2].to_dict("records")
    external_urls = []
    page = browser.new_page()
    page.route(
        lambda url: "//127.0.0.1:" not in url,
        lambda route: external_urls.append(route.request.url) or route.abort(),
    )
    expect.set_options(timeout=60_000)
    answer_box = page.get_by_label("Is the caption")
    caption = page.get_by_label("Caption", exact=True)
    submit = page.get_by_role("button", name="Submit")

    def upload_image(file):
        """Drop `file` on the image component, whether or not it already shows an image."""
        create_data_transfer = """([name, bytes]) => {
            const dropped = new DataTransfer();
            dropped.items.add(new File([new Uint8Array(bytes)], name, {type: "image/png"}));
            return dropped;
        }"""
        data_transfer = page.evaluate_handle(
            create_data_transfer, [Path(file).name, list(Path(file).read_bytes())]
        )
        target = page.get_by_text("Drop Image Here").or_(page.locator(".image-frame").first).first
        target.dispatch_event("drop", {"dataTransfer": data_transfer})
        expect(page.locator(f"img[src$='{Path(file).name}']")).to_have_count(1)

    try:
        page.goto(demo.stdout.readline().split()[1])
        upload_image(post["image"])
        caption.fill(other_post["text"])
        submit.click()
        caption.fill(post["text"])  # While the first request is still running.
        expect(page.get_by_text("Answering…")).to_be_visible()
        expect(page.get_by_text("Answering…")).to_be_hidden()
        page.wait_for_timeout(1000)
        expect(answer_box).to_have_value("")
        caption.fill(other_post["text"])
        submit.click()
        caption.fill(post["text"])
        submit.click()
        expect(answer_box).to_have_value(re.compile(f"{post['probability']:.2f}"))
        expect(page.get_by_label("Explanation")).to_have_value(post["explanation"])
        expect(page.locator("img[src*='/file=']")).to_have_count(2)
        assert page.get_by_label("Share").count() == 0
        assert list(temporary_directory.rglob(post["image"].name))

        upload_image(other_post["image"])
        expect(answer_box).to_have_value("")
        caption.fill(other_post["text"])
        submit.click()
        expect(answer_box).to_have_value(re.compile(f"{other_post['probability']:.2f}"))

        caption.fill("crash")
        submit.click()
        expect(answer_box).to_have_value(re.compile("Not answered: ZeroDivisionError"))
        expect(page.get_by_text("Answering…")).to_be_hidden()
        caption.fill(other_post["text"])

        heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
        for name, content, message in [
            ("a.heic", heic, "not readable"),
            ("b.png", b"", "empty"),
            ("c.png", b"text", "not readable"),
        ]:
            Path(name).write_bytes(content)
            upload_image(name)
            expect(answer_box).to_have_value("")
            submit.click()
            expect(answer_box).to_have_value(re.compile(f"image {name} is {message}"))
    finally:
        demo.terminate()
        demo.wait()
    assert external_urls == []
    assert [path for path in temporary_directory.rglob("*") if path.is_file()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "method"), [("scenes-all", "s3"), ("sarcnet-loop", "s3"), ("photos", "label-only")]
)
def test_model_card_example_gives_same_probability(profile, method):
    shutil.copy(ROOT / "docs/example.png", "image.jpg")
    overrides = {"model": {"precision": "float32"}, "export": {"method": method}}
    params = validate_params(merge_configs(load_profile_values(profile), overrides), profile)
    vlm = VLM(params.model, 0)
    adapter = create_adapter(vlm, params.train, 0)
    for name, weight in adapter.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    save_adapter(vlm, adapter, Path("adapter"))
    import_notebook_definitions("08_export").export_model(
        params, Path("adapter"), pd.DataFrame(), [], [], Path("models/scenes")
    )
    expected = s3msd.load("models/scenes").predict("image.jpg", "Its caption")

    card = Path("models/scenes/README.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", card, re.DOTALL)[1], namespace := {})
    assert namespace["probability"] == pytest.approx(expected.probability, abs=1e-3)
    generated_turns = namespace["dialogue"][1 : 2 * len(params.prompt.generated_turns) : 2]
    assert expected.explanation.startswith(" ".join(generated_turns))

    exec(extract_doc_example("using.md", "Merge its weights"), namespace)
    merged = namespace["AutoModelForImageTextToText"].from_pretrained("merged")
    name = "model.text_model.layers.0.mlp.up_proj"
    layer = vlm.model.get_submodule(name)
    expected = layer.base_layer.weight + layer.get_delta_weight("default")
    torch.testing.assert_close(merged.get_submodule(name).weight, expected)
