"""The exported model, through the Python API and the command line."""

import json
import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import s3msd
from s3msd.cli import main
from s3msd.config.settings import ModelConfig
from s3msd.data.table_reader import read_table
from s3msd.evaluation.external_predictions import join_to_posts
from s3msd.evaluation.prediction_files import read_predictions
from s3msd.generation.generator import ResponseGenerator
from s3msd.model.vlm import VLM
from s3msd.records import Post
from s3msd.utils.errors import InputError
from support.factories import LFS_POINTER, ROOT, make_posts
from support.project import Project

pytestmark = pytest.mark.xdist_group("exported")  # Only one worker builds the model.


def test_predict_matches_evaluation_and_writes_no_files(exported_model, evaluation_table):
    predictor = s3msd.load(exported_model)
    batched = predictor.predict(list(evaluation_table["image"]), list(evaluation_table["text"]))
    unbatched = [
        predictor.predict(Image.open(row.image), row.text) for row in evaluation_table.itertuples()
    ]
    for predictions in (batched, unbatched):
        assert [prediction.label for prediction in predictions] == list(
            evaluation_table["prediction"]
        )
        explanations = [prediction.explanation for prediction in predictions]
        assert explanations == list(evaluation_table["explanation"])
        assert [prediction.probability for prediction in predictions] == pytest.approx(
            evaluation_table["probability"], abs=1e-5
        )
    assert predictor.predict([], []) == []
    assert "&lt;b&gt;pet" in batched._repr_html_()
    assert "<b>pet" not in batched._repr_html_()
    assert list(Path().iterdir()) == [Path("model")]


@pytest.mark.parametrize(
    ("image", "text", "message"),
    [
        ("gone.jpg", "hi", "gone.jpg is missing"),
        (["a.png", "b.png"], "hi", "list of 2 captions"),
        ("a.png", None, "use '' for none"),
    ],
)
def test_predict_names_invalid_arguments(exported_model, image, text, message):
    with pytest.raises(InputError, match=message):
        s3msd.load(exported_model).predict(image, text)


def test_load_accepts_run_adapter_and_rejects_damaged_weights(exported_project, exported_model):
    adapter_directory = exported_project.root / "runs/tiny/s3/seed0/iter1/adapter"
    post = ROOT / "docs/example.png", "Hi"
    assert s3msd.load(adapter_directory).predict(*post) == s3msd.load(exported_model).predict(*post)
    weights = Path(exported_model, "adapter_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"adapter_model\.safetensors is truncated"):
        s3msd.load(exported_model)
    weights.unlink()
    with pytest.raises(InputError, match=r"model has no adapter_model\.safetensors"):
        s3msd.load(exported_model)


def test_predict_reads_caption_end_and_notes_truncation(
    exported_model, evaluation_table, monkeypatch
):
    predictor = s3msd.load(exported_model)
    image = evaluation_table["image"][0]
    filler = "lovely pet " * 300
    first, second = predictor.predict([image] * 2, [f"{filler} great", f"{filler} rain"])
    assert abs(first.probability - second.probability) > 1e-7
    assert first.note == second.note == ""

    captions = []
    generate_batch = ResponseGenerator.generate_batch

    def record_captions(generator, batch):
        captions.extend(post.text for post, _ in batch)
        return generate_batch(generator, batch)

    monkeypatch.setattr(ResponseGenerator, "generate_batch", record_captions)
    monkeypatch.setattr(VLM, "context_length", 300)
    prediction = predictor.predict(image, f"{filler} rain")
    assert "caption was truncated to its first and last" in prediction.note
    assert captions[0].startswith("lovely pet") and captions[0].endswith("rain")
    assert 100 < len(predictor._vlm.tokenizer.encode(captions[0])) < 300

    pd.DataFrame({"image": image, "text": ["short", filler]}).to_csv("posts.csv", index=False)
    command = ["predict", exported_model, "posts.csv", "-o", "out.csv"]
    assert main(command) == main(command) == 0
    assert list(pd.read_csv("out.csv")["caption_note"].notna()) == [False, True]


def test_cli_predicts_single_post(exported_model, evaluation_table, capsys):
    row = evaluation_table.iloc[0]
    command = ["predict", exported_model, "--image", str(row["image"])]
    assert main([*command, "--text", row["text"]]) == 0
    assert f"explanation: {row['explanation']}" in capsys.readouterr().out
    assert main(command) == 1


def test_cli_predict_preserves_row_order_and_resumes(exported_model, evaluation_table, monkeypatch):
    table = evaluation_table[["id", "image", "text", "label"]].astype(str)
    table.loc[1, "image"] = "gone.jpg"
    table.loc[2, "label"] = "?"
    table.loc[3, "id"] = table["id"][0]
    table.to_csv("posts.csv", index=False)
    batches = []
    generate_batch = ResponseGenerator.generate_batch

    def interrupt_fourth_batch(generator, batch):
        batches.append(batch)
        if len(batches) == 4:
            raise KeyboardInterrupt
        return generate_batch(generator, batch)

    monkeypatch.setattr(ResponseGenerator, "generate_batch", interrupt_fourth_batch)
    command = ["predict", exported_model, "posts.csv", "-o", "out/answers.csv"]
    assert main(command) == 130
    assert not Path("out/answers.csv").exists()
    assert main(command) == 0
    assert len(batches) == 10 + 1
    assert list(Path("out").iterdir()) == [Path("out/answers.csv")]

    actual = pd.read_csv("out/answers.csv", dtype={"id": str})
    assert list(actual) == ["id", "prediction", "probability", "explanation", "label"]
    assert list(actual["id"]) == list(table["id"])
    assert "posts.csv, row 3: image" in actual["explanation"][1]
    assert actual.isna().sum().tolist() == [0, 1, 1, 0, 1]
    assert list(actual["prediction"].drop(1)) == list(evaluation_table["prediction"].drop(1))
    assert list(actual["probability"].drop(1)) == pytest.approx(
        evaluation_table["probability"].drop(1).tolist(), abs=1e-5
    )


def test_cli_predict_accepts_unlabeled_table_and_protects_input(exported_model, evaluation_table):
    evaluation_table[["image", "text"]][:2].to_csv("posts.csv", index=False)
    assert main(["predict", exported_model, "posts.csv", "-o", "./posts.csv"]) == 1
    assert main(["predict", exported_model, "posts.csv", "-o", "out.csv"]) == 0
    assert list(pd.read_csv("out.csv")) == ["id", "prediction", "probability", "explanation"]
    pd.read_csv("out.csv").assign(label=1).to_csv("out.csv", index=False)
    assert main(["predict", exported_model, "posts.csv", "-o", "out.csv"]) == 1
    assert list(pd.read_csv("out.csv")["label"]) == [1, 1]


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl", "out.json", "out.parquet"])
def test_cli_predict_output_round_trips_and_protects_other_files(
    exported_model, evaluation_table, name, capsys
):
    ids = ["-Xk3a", "@bob", "a\r=1+1", "007", "'=quoted", "_x0041_"]
    posts = evaluation_table[["image", "text", "label"]][:6].assign(
        id=ids, split=["", *["test"] * 5]
    )
    posts.to_csv("posts.csv", index=False, lineterminator="\r\n")
    command = ["predict", exported_model, "posts.csv", "-o", name]
    assert main(command) == main(command) == 0
    rows = list(read_table(Path(name), {}, required_column="prediction"))
    assert (len(rows), rows[0].table.header[-1]) == (6, "split")
    if name == "out.csv":
        assert not any(row.cells["id"].startswith(tuple("=+-@")) for row in rows)
    if name == "out.xlsx":
        assert {cell.data_type for cell in openpyxl.load_workbook(name).active["A"]} == {"s"}
    expected_posts = [
        Post(id_, "test", "", label, "") for id_, label in zip(ids, posts["label"], strict=True)
    ]
    assert list(join_to_posts(Path(name), expected_posts)["prediction"]) == list(
        evaluation_table["prediction"][:6]
    )

    capsys.readouterr()
    assert main(["score", name, "--json"]) == 0
    is_correct = (evaluation_table["label"] == evaluation_table["prediction"])[1:6]
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(100 * is_correct.mean())
    Path("external.csv").write_text("id,prediction,probability,explanation,my notes\n1,1,1,x,y\n")
    assert main([*command[:-1], "external.csv"]) == 1
    assert "my notes" in Path("external.csv").read_text()


def test_cli_score_reads_run_predictions(exported_project, evaluation_table, capsys):
    file = exported_project.root / "runs/tiny/predictions/s3-seed0-iter1.jsonl"
    assert main(["score", str(file), "--json", "--split", "val"]) == 0
    valid = evaluation_table[evaluation_table["split"] == "valid"]
    is_correct = valid["label"] == valid["prediction"]
    assert json.loads(capsys.readouterr().out)["accuracy"] == 100 * is_correct.mean()


def test_export_loads_with_transformers_and_peft(exported_model, tiny_model):
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForImageTextToText

    name = tiny_model()["name"]
    assert PeftConfig.from_pretrained(exported_model).base_model_name_or_path == Path(name).name
    base = AutoModelForImageTextToText.from_pretrained(name)
    tokens = torch.tensor([[40, 41, 42]])
    untrained = base(input_ids=tokens).logits
    trained = PeftModel.from_pretrained(base, exported_model)(input_ids=tokens).logits
    actual = s3msd.load(exported_model)._vlm.model(input_ids=tokens).logits
    torch.testing.assert_close(trained, actual, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(trained, untrained, atol=1e-2)


def test_model_card_reports_score_and_dataset(exported_model, evaluation_table):
    test_rows = evaluation_table[evaluation_table["split"] == "test"]
    card = Path(exported_model, "README.md").read_text()
    row = next(line for line in card.splitlines() if "| test" in line)
    assert float(row.split("|")[3]) == 100 * (test_rows["label"] == test_rows["prediction"]).mean()
    assert "24 posts of `data/mine/posts.csv`" in card


def test_report_scores_choices_and_model_card_repeats_warnings(
    exported_model, exported_project, evaluation_table
):
    tables = exported_project.root / "runs/tiny/report/tables"
    test_rows = evaluation_table[evaluation_table["split"] == "test"]
    is_correct = test_rows["explanation"].str.contains("something unpleasant") == test_rows["label"]
    reasons = pd.read_csv(tables / "reasons.csv").set_index(["split", "method"])
    assert reasons.loc[("test", "s3"), "1. pleasant or unpleasant"] == 100 * is_correct.mean()
    assert reasons.loc[("test", "s3"), "pictures"] == 8
    # A random-weight model triggers some warnings.
    warnings = pd.read_csv(tables / "warnings.csv")["warning"]
    assert len(warnings) > 0
    assert all(warning in Path(exported_model, "README.md").read_text() for warning in warnings)


@pytest.mark.slow
def test_run_starts_from_export_and_reports_external_models(
    exported_model, evaluation_table, tiny_model, tmp_path, chat_server
):
    metadata_path = Path(exported_model, "s3msd.json")
    metadata = json.loads(metadata_path.read_text())
    metadata_path.write_text(json.dumps(metadata | {"saw_references": True}))
    project = Project.create(
        tmp_path / "next", tiny_model() | {"adapter": str(tmp_path / exported_model)}
    )
    test_rows = evaluation_table[evaluation_table["split"] == "test"]
    test_rows[["id"]].assign(prediction=test_rows["label"]).to_csv(
        project.root / "external.csv", index=False
    )
    project.edit(
        runs={"hosted": [chat_server.row]},
        experiments={"subset": 3},
        report={"files": {"oracle": "external.csv"}},
        bootstrap={"samples": 1, "rationalise": True},
    )
    chat_server.script = [{"content": None, "refusal": "No."}]
    project.run_in_process()

    run_directory = project.root / "runs/tiny"
    initial_predictions = read_predictions(run_directory / "predictions/untrained.jsonl")
    assert list(initial_predictions["probability"]) == list(evaluation_table["probability"])
    assert "has seen reference" in (project.root / "models/tiny/README.md").read_text()
    examples = pd.read_json(run_directory / "s3/seed0/iter1/sets/examples.jsonl", lines=True)
    assert examples["kept"].sum() == 24  # `fit_label` gives every post a correct response.
    assert chat_server.url not in (run_directory / "report/run.json").read_text()
    table = pd.read_csv(run_directory / "report/tables/main.csv").set_index(["split", "method"])
    assert table["accuracy"]["test", "oracle"] == 100
    assert table.loc["subset", "posts"].to_dict() == dict.fromkeys(
        ["far", "oracle", "s3", "text-only", "zero-shot", "zero-shot-tuned"], 6
    )
    assert table.loc[("subset", "far"), ["accuracy", "unanswered"]].tolist() == [50, 1]


@pytest.mark.slow
def test_run_rejects_held_out_posts_in_initial_adapter(exported_model, tiny_model, tmp_path):
    project = Project.create(
        tmp_path / "next", tiny_model() | {"adapter": str(tmp_path / exported_model)}
    )
    project.edit(data={"shift": "data/mine/posts.csv", "path": "data/mine/other.csv"})
    file = project.root / "data/mine/other.csv"
    pd.read_csv(file).assign(split=["train", "train", "valid", "test"]).to_csv(file, index=False)
    with pytest.raises(InputError, match="was trained on 24 of this run's held-out posts"):
        project.run_in_process()


def test_predict_accepts_in_memory_images(exported_model, evaluation_table):
    predictor = s3msd.load(exported_model)
    path = evaluation_table["image"][0]
    expected = predictor.predict(path, "hi")
    array = np.array(Image.open(path))
    buffer = BytesIO()
    Image.open(path).save(buffer, "PNG")
    with path.open("rb") as file:
        for image in (array, path.read_bytes(), buffer, file):
            assert predictor.predict(image, "hi") == expected
    assert len(predictor.predict(np.stack([array, array]), ["a", "b"])) == 2
    with pytest.raises(InputError, match=r"ndarray is not an image.*uint8"):
        predictor.predict(array / 255, "hi")


def test_predict_rejects_only_oversized_caption(exported_model, evaluation_table):
    image = evaluation_table["image"][0]
    caption = "so great " * 6000
    with pytest.raises(InputError, match="the limit is 3,000"):
        s3msd.load(exported_model).predict(image, caption)
    pd.DataFrame({"image": image, "text": [caption, "short"]}).to_csv("posts.csv", index=False)
    assert main(["predict", exported_model, "posts.csv", "-o", "out.csv"]) == 0
    predictions = pd.read_csv("out.csv")
    assert list(predictions["prediction"].notna()) == [False, True]
    assert "posts.csv, row 2: the caption" in predictions["explanation"][0]


def test_load_rejects_mismatched_weights(exported_model):
    file = Path(exported_model, "adapter_model.safetensors")
    weights = {key.replace("text_model", "other"): value for key, value in load_file(file).items()}
    save_file(weights, file)
    with pytest.warns(UserWarning), pytest.raises(InputError, match="model does not fit"):
        s3msd.load(exported_model)


def test_vlm_rejects_adapter_as_base_model(exported_model, tiny_model):
    with pytest.raises(InputError, match=r"Give it as model\.adapter"):
        VLM(ModelConfig(name=exported_model), 0)
    merged = shutil.copytree(tiny_model()["name"], "merged")
    shutil.copytree(exported_model, merged, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"merged contains adapter_config\.json"):
        VLM(ModelConfig(name=merged, picture_size=64), 0)


def test_export_skips_collapsed_model(exported_project, tmp_path):
    project = exported_project.copy(tmp_path / "project")
    path = project.root / "runs/tiny/predictions/s3-seed0-iter1.jsonl"
    path.write_text(path.read_text().replace('"prediction": 0', '"prediction": 1'))
    config_path = project.root / "models/tiny/adapter_config.json"
    config_path.write_text("previous export")
    project.edit(guards={"min_class_share": 0.02})
    with pytest.raises(InputError, match=r'(?s)Macro-F1.*not exported.*"yes" to 100%'):
        project.run_in_process(only="export")
    assert config_path.read_text() == "previous export"
    project.edit(guards={"min_class_share": 0})
    project.run_in_process(only="export")
    assert "peft_type" in config_path.read_text()


def test_cli_score_rejects_duplicates_and_omits_single_class_f1(capsys):
    Path("twice.csv").write_text("id,label,prediction\na,1,1\nb,0,1\na,1,1\n")
    assert main(["score", "twice.csv"]) == 1
    assert "twice.csv, row 4: the id a is in row 2 too" in capsys.readouterr().err
    Path("one.csv").write_text("id,label,prediction\na,1,1\nb,1,1\n")
    assert main(["score", "one.csv"]) == 0
    output = capsys.readouterr()
    assert output.out == "accuracy: 100.00\n"
    assert "need both classes" in output.err


def test_predict_replaces_lone_surrogate(exported_model):
    predictor = s3msd.load(exported_model)
    image_path = make_posts("images", 1)[0].picture
    assert predictor.predict(image_path, "fun \ud83d") == predictor.predict(
        image_path, "fun \ufffd"
    )


def test_predict_selects_frame_of_open_animation(exported_model):
    frame = Image.open(make_posts("images", 1)[0].picture)
    Image.new("RGB", frame.size).save("animated.png", save_all=True, append_images=[frame])
    animation = Image.open("animated.png")
    predictor = s3msd.load(exported_model)
    assert predictor.predict(animation, "fun") == predictor.predict(frame, "fun")
    assert animation.tell() == 0


def test_load_names_lfs_pointer(exported_model):
    Path(exported_model, "adapter_model.safetensors").write_text(LFS_POINTER)
    with pytest.raises(InputError, match=r"adapter_model\.safetensors .*`git lfs pull`"):
        s3msd.load(exported_model)
