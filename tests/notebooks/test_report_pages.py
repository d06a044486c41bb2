"""Table 2 of the report, the `posts.html` page, and `load_responses`."""

from pathlib import Path

import pandas as pd
import pytest

import s3msd
from s3msd.evaluation.answer_table import ANSWER_COLUMNS, POST_COLUMNS, write_posts_page
from s3msd.records import read_responses
from s3msd.training_sets import read_examples
from support.factories import DEFAULTS, build_config, import_notebook_definitions, write_image

HTML_CAPTION = "</script><img src=x onerror=\"document.title='hit'\"> {{data}} <!--"


@pytest.fixture
def report():
    return import_notebook_definitions("07_report")


@pytest.fixture
def predictions():
    """Each method's predictions for four posts, two per class."""
    answers = {"s3": "0011", "my_own": "0111", "v-star-k10": "0011", "v-star-k3": "1111"}
    return pd.DataFrame(
        {"method": method, "seed": 0, "split": split}
        | {"label": int(index > 1), "prediction": int(digit)}
        for method, digits in (answers | {"label-only": "0001"}).items()
        for split in (("test", "shift") if method == "s3" else ("test",))
        for index, digit in enumerate(digits)
    )


def test_table_2_matches_paper_order_names_and_bold(report, predictions):
    markdown = report.format_table_2_markdown(predictions, build_config().model_dump())
    header, _, *rows, _, note, _, _ = markdown.splitlines()
    assert "harmonic mean" in note  # For 0001, macro P is 5/6 and macro R 3/4. Macro-F1 is 73.33.
    cells = [[cell.strip() for cell in row.split("|")[1:-1]] for row in [header, *rows]]
    assert [[row[index] for index in (0, 1, 2, 5, 9)] for row in cells] == [
        ["Method", "w/ E?", "In-distribution Acc.", "In-distribution F1", "Shifted F1"],
        ["Labels only", "✗", "75.00", "78.95", "-"],
        ["V-STaR (k = 3)", "✓", "50.00†", "33.33†", "-"],
        ["V-STaR (k = 10)", "✓", "**100.00**", "**100.00**", "-"],
        ["my_own", "✗", "75.00", "78.95", "-"],
        ["S³-MSD", "✓", "**100.00**", "**100.00**", "**100.00**"],
    ]


def test_table_2_renames_label_supervised_method(report, predictions):
    table = report.format_table_2_markdown(predictions, DEFAULTS)
    assert "Constrained choices (s3)" in table and "S³-MSD" not in table


def test_table_2_marks_inflated_row_without_bold(report):
    labels = [0] * 50 + [1] * 50
    answers_by_method = {"s3": [0] * 28 + [1] * 50 + [0] * 22, "star": [0] * 6 + [1] * 94}
    predictions = pd.concat(
        pd.DataFrame({"label": labels, "prediction": answers, "method": method})
        for method, answers in answers_by_method.items()
    ).assign(seed=0, split="test")
    markdown = report.format_table_2_markdown(predictions, build_config().model_dump())
    star_row, s3_row = markdown.splitlines()[2:4]
    assert "64.70†" in star_row and "**" not in star_row
    assert "**56.00**" in s3_row  # Both methods have this accuracy.


@pytest.mark.slow
def test_posts_page_filters_sorts_and_escapes_captions(browser):
    image_path = str(write_image("one.png"))
    rows = []
    for index in range(5000):
        caption = HTML_CAPTION if index == 0 else f"Post {index}"
        post = (["valid", "test"][index % 2], f"p{index}", image_path, caption, 1)
        outputs = [("s3", 1, 0.9), ("s3", 2, index / 5000), ("other", 1, None)]
        for method, iteration, probability in outputs:
            answer = None if probability is None else int(probability > 0.5)
            explanation = f"<b>why</b> {iteration}"
            rows.append(
                (*post, method, 0, iteration, answer, probability, explanation, answer == 1)
            )
    table = pd.DataFrame(rows[::-1], columns=POST_COLUMNS + ANSWER_COLUMNS)
    table = table.astype({"prediction": "Int64"})
    write_posts_page(table, build_config(name="mine"), Path("posts.html"))

    page = browser.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(Path("posts.html").absolute().as_uri())

    def read_page_state():
        captions = page.locator(".caption").all_inner_texts()
        return page.locator("#count").inner_text(), captions[:2]

    assert read_page_state() == ("2500 posts, 1251 wrong", [HTML_CAPTION, "Post 2"])
    assert page.locator("article").count() == page.locator("img").count() == 40
    assert page.locator("img").first.evaluate("image => image.naturalWidth") == 48
    page.click("#more")
    assert page.locator("article").count() == 80

    page.select_option("#split", "test")
    page.select_option("#outcome", "right")
    page.goto(Path(image_path).absolute().as_uri())
    page.go_back()
    assert (page.input_value("#split"), page.input_value("#outcome")) == ("test", "right")
    assert read_page_state() == ("1250 posts, 0 wrong", ["Post 2501", "Post 2503"])
    page.select_option("#other", "other")  # This method is incorrect on every post.
    assert read_page_state()[0] == "1250 posts, 0 wrong"
    page.select_option("#outcome", "wrong")
    assert read_page_state()[0] == "0 posts, 0 wrong"
    page.select_option("#outcome", "all")
    page.reload()
    assert read_page_state()[0] == "1250 posts, 0 wrong"
    page.evaluate("location.hash = 'split=valid&other='")
    page.get_by_text("2500 posts, 1251 wrong").wait_for()
    page.select_option("#other", "other")
    page.fill("#search", "post 4998")
    assert read_page_state() == ("1 posts, 0 wrong, in all splits", ["Post 4998"])
    assert page.inner_text("#question").endswith("Is the caption sarcastic?")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("th").first.is_visible()
    page.click("summary")
    explanations = page.locator("details td:last-child").all_inner_texts()
    assert explanations == ["<b>why</b> 1", "<b>why</b> 2"]
    page.select_option("#method", "other")
    assert read_page_state() == ("0 posts, 0 wrong, in all splits", [])
    assert (page.title(), errors) == ("mine: most confident errors first", [])


def test_table_2_has_standard_deviation_and_added_column(report, predictions, monkeypatch):
    compute_table_metrics = report.compute_table_metrics

    def compute_extended_metrics(run):
        return compute_table_metrics(run) | {"% yes": 100 * run["prediction"].mean()}

    monkeypatch.setattr(report, "compute_table_metrics", compute_extended_metrics)
    first_seed = predictions[predictions["method"] == "label-only"]
    second_seed = first_seed.assign(seed=1, prediction=[0, 0, 1, 1])
    both_seeds = pd.concat([predictions, second_seed])
    latex = report.format_table_2_latex(both_seeds, build_config().model_dump())
    [row] = [line for line in latex.splitlines() if line.startswith("Labels only")]
    assert r"87.50 $\pm$ 17.68" in row
    assert r"37.50 $\pm$ 17.68" in row
    assert r"& \% yes" in latex


def test_load_responses_matches_stored_sets(exported_project):
    from datasets import Dataset

    run_directory = exported_project.root / "runs/tiny"
    table = s3msd.load_responses(run_directory)
    examples = read_examples(run_directory / "s3/seed0/iter1/sets/examples.jsonl")
    assert len(table) == len(read_responses(run_directory / "s3/seed0/iter1/sets/history.jsonl"))
    selected = table[table["self_training"]]
    expected_ids = [example.right.id for example in examples if example.kept]
    assert sorted(selected["id"]) == sorted(expected_ids)
    assert (selected["answer"] == selected["label"]).all()
    pair_count = sum(bool(example.wrong) for example in examples)
    assert table["self_calibrating"].sum() == 2 * pair_count > 0
    assert table["self_focusing"].sum() == sum(bool(example.noised) for example in examples) > 0
    assert Dataset.from_pandas(table)[0]["picture"].startswith("data/mine/images/")
