"""Inputs that could be silently misread, or rejected with an incorrect cause."""

import json
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pytest

from s3msd.cli import main
from s3msd.data.loading import load_dataset, load_prediction_rows
from s3msd.utils.errors import InputError
from support.factories import build_config, write_image


@pytest.fixture(autouse=True)
def _write_images(_change_to_tmp_path):
    for index in range(4):
        write_image(f"d/images/{index}.png", index)


def load_files(files, source=None, **options):
    for name, content in files.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(content if isinstance(content, str) else json.dumps(content))
    return load_dataset(source or f"d/{next(iter(files))}", Path("cache"), **options)


def get_rows(dataset):
    assert dataset.skipped == []
    return [(post.split, post.text, post.label) for post in dataset.posts]


def build_class_label_dataset(names):
    features = {"image": datasets.Value("binary"), "text": datasets.Value("string")}
    features["label"] = datasets.ClassLabel(names=names)
    images = [Path(f"d/images/{index}.png").read_bytes() for index in range(3)]
    table = {"image": images, "text": ["a", "NA", "c"], "label": [0, 1, -1]}
    return datasets.Dataset.from_dict(table, datasets.Features(features))


def test_load_dataset_reads_class_label_names():
    posts = build_class_label_dataset(["sarcastic", "not_sarcastic"])
    expected = [("a", 1), ("NA", 0), ("c", None)]
    posts.to_parquet("d/p.parquet")
    assert get_rows(load_files({}, "d/p.parquet")) == [(None, *row) for row in expected]
    datasets.DatasetDict(train=posts, validation=posts).save_to_disk(
        "saved", num_shards={"train": 2, "validation": 1}
    )
    saved = load_files({}, "saved")
    assert get_rows(saved) == [(split, *row) for split in ("train", "valid") for row in expected]
    assert len({post.id for post in saved.posts}) == 6

    build_class_label_dataset(["dry", "wet"]).to_parquet("d/p.parquet")
    assert "unknown label 'dry'" in load_files({}, "d/p.parquet").skipped[0].reason


def test_label_mapping_applies_and_lists_unknown_values(capsys):
    table = {"p.csv": "image,text,label\n0,a,Very twisted\n1,b,-1\n2,c,1.0\n3,d,mild\n"}
    labels = {"yes": ["very_twisted", "mild", -1], "no": [1]}
    dataset = load_files(table, labels=build_config(data={"labels": labels}).data.labels)
    assert [post.label for post in dataset.posts] == [1, 1, 0, 1]
    assert main(["check", "d/p.csv", "--label", "yes=mild"]) == 0
    output = capsys.readouterr()
    assert "'mild' is yes (1)" in output.out
    assert "neither yes nor no: 'Very twisted', '-1'." in output.err
    assert "data.labels" in output.err
    with pytest.raises(InputError, match="cannot mean both"):
        load_files(table, labels={"yes": ["Mild"], "no": ["mild"]})


def test_check_prints_dataset_summary(capsys):
    Path("d/p.csv").write_text("image,text,label\n0,,0\n", "utf-16")
    assert main(["check", "d"]) == 0
    output = capsys.readouterr()
    assert (
        "p.csv (utf-16): picture from 'image', text from 'text', label from 'label'" in output.out
    )
    assert "post 0 has the image d/images/0.png" in output.out
    assert "Every caption is empty" in output.err


@pytest.mark.parametrize(
    ("role", "alias", "equal_value", "different_value", "expected"),
    [
        ("label", "is_sarcastic", "Yes", "no", ("test", "x", 0)),
        ("text", "caption", "x", "y", ("test", "y", 1)),
        ("split", "set", "testing", "dev", ("valid", "x", 1)),
    ],
)
def test_conflicting_columns_must_agree(role, alias, equal_value, different_value, expected):
    table = f"image,text,label,split,target,{alias}\n0,x,1,test,the boss,{equal_value}\n"
    assert get_rows(load_files({"p.csv": table})) == [("test", "x", 1)]
    table += f"1,x,1,test,the boss,{different_value}\n"
    with pytest.raises(
        InputError, match=f"row 3: the {role} column could be '{role}' or '{alias}'"
    ):
        load_files({"p.csv": table})
    assert get_rows(load_files({"p.csv": table}, columns={role: alias}))[1] == expected


@pytest.mark.parametrize("name", ["p.csv", "p.jsonl"])
def test_deeply_nested_boxes_skip_one_row(name):
    deep = "[" * 5000 + "]" * 5000
    lines = ["image,text,boxes", f"0,x,{deep}", "1,y,"]
    if name == "p.jsonl":
        lines = [f'{{"image": "0", "text": "x", "boxes": {deep}}}', '{"image": "1", "text": "y"}']
    dataset = load_files({name: "\n".join(lines)})
    assert ([post.text for post in dataset.posts], len(dataset.skipped)) == (["y"], 1)


@pytest.mark.parametrize(
    ("names", "is_merged"),
    [
        (["test.csv", "test - Copy.csv"], False),
        (["test.csv", "test2.csv"], False),
        (["test_v1.csv", "test_v2.csv"], False),
        (["test.csv", "test.tsv"], False),
        (["val.csv", "dev.csv"], False),
        (["test-00000-of-00001.csv", "test-00000-of-00001 - Copy.csv"], False),
        (["test-00000-of-00001.csv", "test-00000-of-00002.csv"], False),
        (["test-9.csv", "test-100.csv"], True),
        (["test-00000-of-00002.csv", "test-00001-of-00002.csv"], True),
        (["test_part1.csv", "test_part2.csv"], True),
    ],
)
def test_split_tables_merge_only_as_shards(names, is_merged):
    files = {name: f"image,text\n{index},x\n" for index, name in enumerate(names)}
    if is_merged:
        assert get_rows(load_files(files, "d")) == [("test", "x", None)] * 2
    else:
        with pytest.raises(InputError, match="could each be") as error:
            load_files(files, "d")
        assert all(name in str(error.value) for name in names)


UNBALANCED_QUOTES = (
    'image,text,label\n0.png,"Best day,1\n1.png,2020,\n2.png,It is 55",not_sarcastic\n'
)


def test_tsv_keeps_unbalanced_quotes():
    posts = load_files({"p.csv": UNBALANCED_QUOTES.replace(",", "\t")}).posts
    assert [post.text for post in posts] == ['"Best day', "2020", 'It is 55"']


@pytest.mark.parametrize(
    "text", [UNBALANCED_QUOTES, 'image,text\n1,"open\n2,y', 'image,text\n1,"so" nice']
)
def test_csv_rejects_unbalanced_quote_with_line_number(text):
    with pytest.raises(InputError, match=r"p\.csv, line 2: a quote is not closed"):
        load_files({"p.csv": text})


def test_csv_keeps_multiline_caption_with_commas():
    dataset = load_files({"p.csv": 'image,text,label\n0.png,"Oh, good\nwell, yes",1\n'})
    assert get_rows(dataset) == [(None, "Oh, good\nwell, yes", 1)]


def test_xlsx_reads_stored_values_and_ignores_formatting():
    workbook = openpyxl.Workbook()
    for row in [["image", "text"], ["0", "=TRIM(C2)"], ["1", "=T(C3)"], ["2", "=C4"]]:
        workbook.active.append(row)
    for row_number in range(5, 3000):
        workbook.active.cell(row_number, 16384).number_format = "0.0"
    workbook.save("original.xlsx")
    with zipfile.ZipFile("original.xlsx") as original, zipfile.ZipFile("d/p.xlsx", "w") as computed:
        for name in original.namelist():
            xml = original.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            xml = xml.replace(b'"B2"><f>TRIM(C2)</f><v>', b'"B2" t="str"><f>TRIM(C2)</f><v>hi')
            computed.writestr(name, xml.replace(b'"B3"><f>', b'"B3" t="str"><f>'))
    dataset = load_files({}, "d/p.xlsx")
    assert [post.text for post in dataset.posts] == ["hi", ""]
    assert "row 4: cell B4 is a formula with no stored value" in dataset.skipped[0].reason


def test_load_prediction_rows_requires_only_caption_and_image():
    workbook = openpyxl.Workbook()
    workbook.active.append(["id", "image", "text", "label", "split"])
    valid_row = ["a", "0", "hi", 1, "test"]
    for column in range(5):
        workbook.active.append([*valid_row[:column], "=F1", *valid_row[column + 1 :]])
    workbook.save("d/p.xlsx")
    *_, posts = zip(*load_prediction_rows("d/p.xlsx", Path("cache"), {}, None, {}), strict=True)
    assert [getattr(post, "text", None) for post in posts] == ["hi", None, None, "hi", "hi"]
    assert "cell B3 is a formula" in posts[1] and "cell C4 is a formula" in posts[2]
    assert len(load_files({}, "d/p.xlsx").skipped) == 5


def test_imagefolder_reads_per_split_or_single_table():
    table = "file_name,text,label\n0.png,NA,1\n"
    image_paths = [
        write_image(f"d/f/{split}/0.png", index) for index, split in enumerate(["train", "val"])
    ]
    per_split = load_files({"f/train/metadata.csv": table, "f/val/metadata.csv": table}, "d/f")
    table = "file_name,text,label\ntrain/0.png,NA,1\nval/0.png,NA,1\n"
    for dataset in (per_split, load_files({"f/metadata.csv": table}, "d/f")):
        assert get_rows(dataset) == [("train", "NA", 1), ("valid", "NA", 1)]
        assert [Path(post.picture) for post in dataset.posts] == image_paths


@pytest.mark.parametrize(
    ("directory", "cause"),
    [("test - Copy", "could each be"), ("extra", "not in a train, valid or test directory")],
)
def test_imagefolder_rejects_unassigned_directory(directory, cause):
    with pytest.raises(InputError, match=cause):
        load_files(
            {f"f/{name}/metadata.csv": "file_name,text\n" for name in ("test", directory)}, "d/f"
        )


def test_mmsd_uses_human_label():
    files = {
        "text/train.txt": "['0', \"it's fine\", 1]\n['1', 'cut\n",
        "text/test2.txt": "['2', 'x', 1, 0]",
    }
    dataset = load_files(files, "d")
    assert [(post.split, post.text, post.label) for post in dataset.posts] == [
        ("train", "it's fine", 1),
        ("test", "x", 0),
    ]
    assert "train.txt, row 2: expected a list" in dataset.skipped[0].reason


def test_more_with_header_labels_all_posts_sarcastic():
    table = "\tpid\ttext\texplanation\ttarget_of_sarcasm\n0\t3\t'so fast'\tslow.\tit\n"
    dataset = load_files({"val_df.tsv": table}, "d")
    assert get_rows(dataset) == [("valid", "so fast", 1)]
    assert (dataset.posts[0].id, dataset.posts[0].explanation) == ("3", "slow.")
    custom_files = {"val_df.tsv": "id\ttext\texplanation\tverdict\n3\tx\ty\t0\n"}
    assert get_rows(load_files(custom_files, "d", columns={"label": "verdict"})) == [
        ("valid", "x", 0)
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"image": "0", "conversations": [{"from": "human"}]}, "contains conversations"),
        ({"data": {"image": "0", "text": "x"}, "label": 1}, "nested records, such as 'data'"),
        ({"image": "0", "dialog": [{"role": "user"}]}, "contains conversations"),
        ({"images": [{"id": 0}], "annotations": [{"caption": "x"}]}, "nested records"),
        ({"url": "https://example.org/0.png", "text": "x"}, "URLs in 'url'"),
    ],
)
def test_read_table_rejects_unsupported_structure(record, cause):
    with pytest.raises(InputError, match=cause):
        load_files({"p.json": [record]})


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("p.jsonl", '{"images": ["0", "1"], "text": "x"}', "has 2 images, and a post takes one"),
        ("p.jsonl", '{"images": "0", "text": {"en": "x"}}', "nested record"),
        ("p.jsonl", '{"images": ', "invalid JSON"),
        ("p.jsonl", "[1]", "must be an object"),
        ("p.csv", "\"['0', '1']\",x", "has 2 images"),
        ("p.csv", "['0.png' '1.png'],x", "has 2 images"),
        ("p.csv", "0.png;1.png,x", "several images"),
        ("p.csv", "a/" * 3000 + ",x", "not a file path"),
        ("p.csv", "gone.png,x", "gone.png is missing under {root}/d"),
    ],
    ids=lambda value: value[:20],
)
def test_load_dataset_skips_invalid_row_with_cause(name, line, cause, tmp_path):
    lines = ["image,text", line, "2,y"]
    if name == "p.jsonl":
        lines = ['{"images": ["0"], "text": "x"}', line, '{"images": ["2"], "text": "y"}']
    dataset = load_files({name: "\n".join(lines)})
    assert dataset.posts[-1].text == "y"
    [skipped] = dataset.skipped
    assert skipped.reason.startswith(f"d/{name}, row 2: ")
    assert cause.format(root=tmp_path) in skipped.reason


def test_skip_reason_mentions_url_only_for_image_urls():
    dataset = load_files(
        {"p.csv": "id,image_url,text\n0,http://example.org/a,x\n9,http://example.org/b,y\n"}
    )
    assert [post.id for post in dataset.posts] == ["0"]
    assert "is a URL" in dataset.skipped[0].reason
    post_url_dataset = load_files({"p.csv": "id,url,text\n9,http://example.org/status/9,y\n"})
    assert "image 9 is missing" in post_url_dataset.skipped[0].reason


def test_load_dataset_skips_invalid_first_line():
    assert len(load_files({"p.jsonl": '{"image": \n{"image": "0", "text": "x"}'}).posts) == 1
    assert len(load_files({"train.txt": "cut', 1]\n['0', 'x', 1]"}).posts) == 1


def test_tilde_expands_in_cells_commands_and_config(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "d"))
    dataset = load_files(
        {"p.csv": "image,text,label,prediction\n~/images/0.png,x,1,1\n"}, "~/p.csv"
    )
    assert get_rows(dataset) == [(None, "x", 1)]
    assert main(["score", "~/p.csv"]) == 0
    assert main(["score", "~$p.csv"]) == main(["check", "~nobody-here/p.csv"]) == 1
    params = build_config(model={"name": "~/a", "adapter": "~/b"}, report={"files": {"c": "~/c"}})
    paths = [params.model.name, params.model.adapter, params.report.files["c"]]
    assert paths == [str(tmp_path / "d" / name) for name in "abc"]
