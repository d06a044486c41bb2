"""Each variant of a table yields the same posts as the clean CSV, or an error with the cause."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from s3msd.cli import main
from s3msd.data.loading import load_dataset, load_run_dataset
from s3msd.utils.errors import InputError
from support.factories import build_config, write_image

HEADER = ["id", "image", "text", "label"]
ROWS = [
    ["862902619928506372", "images/a.png", "it’s “fine”, café; really", "1"],
    ["007", "images/b.png", 'two\nlines, "quoted"', "0"],
    ["3", "images/c.png", "NA", "1"],
    ["4", "images/d.png", "null", "0"],
    ["5", "images/e.png", "", "0"],
]
EXPECTED = [(post_id, path, text, int(label)) for post_id, path, text, label in ROWS]


@pytest.fixture(autouse=True)
def _write_images(_change_to_tmp_path):
    for seed, row in enumerate(ROWS):
        write_image(row[1], seed)


def format_csv(rows, **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | options).writerows(rows)
    return file.getvalue()


def load_content(content, name="posts.csv", **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_dataset(name, Path("cache"), **options)


def summarize_posts(dataset):
    assert dataset.skipped == []
    return [(post.id, post.picture, post.text, post.label) for post in dataset.posts]


CLEAN_CSV = format_csv([HEADER, *ROWS])
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
TABLE_VARIANTS = {
    "clean.csv": CLEAN_CSV,
    "bom.csv": CLEAN_CSV.encode("utf-8-sig"),
    "utf16.csv": CLEAN_CSV.encode("utf-16"),
    "utf16-without-mark.csv": CLEAN_CSV.encode("utf-16-be"),
    "windows.csv": CLEAN_CSV.encode("cp1252"),
    "crlf.csv": CLEAN_CSV.replace("\n", "\r\n"),
    "cr.csv": CLEAN_CSV.replace("\n", "\r"),
    "semicolons.csv": format_csv([HEADER, *ROWS], delimiter=";"),
    "typed.csv": "id, image, text, label\n"
    + "".join(", ".join(format_csv([[cell]])[:-1] for cell in row) + "\n" for row in ROWS),
    "sep-line.csv": "sep=;\n" + format_csv([HEADER, *ROWS], delimiter=";"),
    "tabs.tsv": format_csv([HEADER, *ROWS], delimiter="\t"),
    "titles.csv": "My posts, 2026\n\nText,\n" + CLEAN_CSV,
    "padded.csv": format_csv([[*row, "", ""] for row in [HEADER, [""] * 4, *ROWS, [" "]]]),
    "unnamed-notes.csv": format_csv([[*HEADER, ""], *([*row, "a note"] for row in ROWS)]),
    "backslashes.csv": CLEAN_CSV.replace("images/", "images\\"),
    "other-computer.csv": CLEAN_CSV.replace("images/", "C:\\Users\\me\\Images\\"),
    "bare-names.csv": CLEAN_CSV.replace("images/", "").replace(".png", ".PNG"),
    "NAMES.CSV": format_csv([["Post ID", " Image_Path", "CAPTION ", "Is sarcastic?"], *ROWS]),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "pandas-by-id.json": pd.DataFrame(RECORDS).set_index("id").to_json(),
    "keyed.json": pd.DataFrame(RECORDS).set_index("id").to_json(orient="index"),
    "lines.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
}


@pytest.mark.parametrize("name", TABLE_VARIANTS)
def test_table_variant_matches_clean_csv(name):
    assert summarize_posts(load_content(TABLE_VARIANTS[name], name)) == EXPECTED


def load_workbook_rows(rows):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("posts")
    for row in rows:
        sheet.append(row)
    workbook.save("posts.xlsx")
    return load_content(None, "posts.xlsx")


def test_xlsx_and_parquet_match_clean_csv():
    typed_rows = [[post_id, path, text, label == "1"] for post_id, path, text, label in ROWS]
    assert summarize_posts(load_workbook_rows([["A title"], [], HEADER, *typed_rows])) == EXPECTED
    pq.write_table(pa.Table.from_pylist(RECORDS), "posts.parquet")
    assert summarize_posts(load_content(None, "posts.parquet")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("it’s what I’d want", "cp1252"),
        ("Grüße süß", "cp1252"),
        ("situação", "cp1252"),
        ("真是太好了", "gb18030"),
        ("отличная погода и всё", "cp1251"),
        ("Świetna pogoda będzie dziś", "cp1250"),
        ("なんて素晴らしい天気", "cp932"),
        ("真是太好了這個天氣", "cp950"),
        ("정말 좋은 날씨네요", "cp949"),
        ("Τι ωραίος καιρός", "cp1253"),
        ("next\u0085line\u2028too", "utf-8"),
    ],
)
def test_detect_encoding_handles_short_samples(text, encoding):
    assert load_content(f"image,text\na,{text}\n".encode(encoding)).posts[0].text == text


@pytest.mark.parametrize("encoding", ["gb18030", "mac_roman"])
def test_detect_encoding_requires_name_if_ambiguous(encoding):
    with pytest.raises(InputError, match=r"posts\.csv, line 2.*ambiguous.*data\.encoding"):
        load_content(CLEAN_CSV.encode(encoding))
    assert summarize_posts(load_content(CLEAN_CSV.encode(encoding), encoding=encoding)) == EXPECTED


def test_detect_encoding_scans_entire_file():
    rows = "a,a caption of the plainest kind\n" * 20_000
    assert (
        load_content(f"image,text\n{rows}a,it’s “fine”\n".encode("cp1252")).posts[-1].text
        == "it’s “fine”"
    )


@pytest.mark.parametrize(
    ("positive", "negative"),
    [
        ("1.0", "0.0"),
        ("1.000e+00", "0E+00"),
        ("１", "Ｎｏ"),
        ("Yes", " no "),
        ("TRUE", "FALSE"),
        ("Sarcastic", "not sarcastic"),
    ],
)
def test_parse_label_accepts_words_and_decimals(positive, negative):
    posts = load_content(f"image,text,label\na,x,{positive}\nb,x,{negative}\nc,x,\n").posts
    assert [post.label for post in posts] == [1, 0, None]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("8.62903E+17,b,x,1,", "rounded the id to 8.62903E+17"),
        ("1,b,x,1,", "duplicate id 1, first in row 2"),
        ("2,b,x,maybe,", "unknown label 'maybe'"),
        ("2,b,x,-1,", "unknown label '-1'"),
        ("2,b,x,1,holdout", "unknown split 'holdout'"),
        ("2,nowhere.jpg,x,1,", "nowhere.jpg is missing"),
        ("2,b,#NAME?,1,", "replaced the caption with #NAME?"),
        ("2,,x,1,", "image cell is empty"),
        ("2,https://example.org/a.jpg,x,1,", "is a URL"),
        ("2,b,oh,great,1,train", "more cells than the header"),
        (f"2,b,{'x' * 1_000_001},1,", "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_skipped_row_reports_file_row_and_cause(row, reason):
    dataset = load_content(f"id,image,text,label,split\n1,a,x,1,\n{row}\n9,c,x,0,dev\n")
    assert [(post.id, post.split) for post in dataset.posts] == [("1", None), ("9", "valid")]
    (skipped,) = dataset.skipped
    assert skipped.reason.startswith("posts.csv, row 3: ")
    assert reason in skipped.reason


def test_xlsx_reports_rounded_numeric_id():
    dataset = load_workbook_rows([HEADER, [862902619928506000, "a", "x", 1], [12, "b", 2026, 0]])
    assert [(post.id, post.text) for post in dataset.posts] == [("12", "2026")]
    assert "rounded the id to 8.62903E+17" in dataset.skipped[0].reason


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "", "is empty"),
        ("p.csv", "image,body\na,x\n", r"no text column.*'image', 'body'.*data\.columns\.text"),
        ("p.csv", "image,text,Text\na,x,y\n", "two columns named"),
        ("p.csv", "image,text\na,ééé\n".encode() + b"b,\xff\n", "line 3: this is not valid utf-8"),
        ("p.json", '[{"image": "a", "text": "x"},\n{"image": ]', "line 2: invalid JSON"),
        ("p.json", "[1, 2]", "row 1: each post must be an object"),
        ("p.xlsx", "not a workbook", "not a valid xlsx"),
        ("p.parquet", "not parquet", "not a valid Parquet"),
        ("p.xls", "old", "Save it as"),
    ],
)
def test_unreadable_table_error_names_file_and_cause(name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_content(content, name)


def test_read_table_rejects_oversized_file():
    with Path("huge.csv").open("wb") as file:
        file.truncate(600_000_000)
    with pytest.raises(InputError, match="over the limit of 500 MB"):
        load_content(None, "huge.csv")


def test_column_mapping_overrides_aliases():
    columns = {"text": "Body", "label": "verdict", "picture": "snap"}
    (post,) = load_content("snap,text,body,verdict\na,unused,mapped,yes\n", columns=columns).posts
    assert (post.text, post.label) == ("mapped", 1)


def test_unquoted_tsv_keeps_quotes():
    assert load_content('image\ttext\na\t"great" job\n', "p.tsv").posts[0].text == '"great" job'


def test_repeated_image_gets_numbered_ids():
    posts = load_content("image,text\na.png,one\na.png,two\n").posts
    assert [post.id for post in posts] == ["a.png", "a.png#2"]


def test_check_prints_json_without_importing_torch():
    Path("p.csv").write_text("id,image,text,label\n1,a,NA,yes\n2,gone,x,no\n3,b,y,\n")
    script = "import sys, s3msd.cli as c; c.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "check", "p.csv", "--json"]
    output = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    images = Path("images").resolve()
    assert output["rows"] == [
        {"id": "1", "split": None, "text": "NA", "label": 1, "picture": f"{images}/a.png"},
        {"id": "3", "split": None, "text": "y", "label": None, "picture": f"{images}/b.png"},
    ]
    assert [(row["id"], sorted(row)) for row in output["skipped"]] == [("2", ["id", "reason"])]


@pytest.mark.parametrize(
    ("rows", "exit_code", "message"),
    [
        ("a,x,1\nb,y,1", 0, "one class only"),
        ("a,x,", 0, "1 rows have no label"),
        ("gone,x,1", 1, "No row"),
        (None, 1, "does not exist"),
    ],
)
def test_check_fails_only_without_usable_rows(capsys, rows, exit_code, message):
    if rows:
        Path("p.csv").write_text(f"image,text,label\n{rows}\n")
    assert main(["check", "p.csv"]) == exit_code
    assert message in capsys.readouterr().err


def test_xlsx_keeps_caption_stored_as_formula():
    assert (
        load_workbook_rows([HEADER, ["1", "a", "=) great day", 1]]).posts[0].text == "=) great day"
    )


def test_image_id_column_takes_precedence_over_id():
    (post,) = load_content("id,image_id,text\na,b,x\n").posts
    assert (post.id, post.picture) == ("a", "images/b.png")


def test_column_mapping_is_required_only_in_main_table():
    with pytest.raises(InputError, match="has no text column named 'body'"):
        load_content("image,text\na,x\n", columns={"text": "body"})
    data = build_config(data={"shift": "posts.csv", "columns": {"text": "body"}}).data
    assert load_run_dataset("posts.csv", Path("cache"), data).posts[0].text == "x"


def test_json_keys_are_ids_except_pandas_index():
    record = {"image": "a.png", "text": "x"}
    assert load_content(json.dumps({"1042": record}), "p.json").posts[0].id == "1042"
    assert load_content(pd.DataFrame([record]).to_json(), "p.json").posts[0].id == "a.png"


def test_label_mapping_does_not_apply_to_references():
    load_content("image,text,label\na,x,1\n")
    for key, label in {"shift": 0, "references": 1}.items():
        data = build_config(data={key: "posts.csv", "labels": {"yes": [0], "no": [1]}}).data
        assert load_run_dataset("posts.csv", Path("cache"), data).posts[0].label == label


PEAK_MEMORY_SCRIPT = """
import sys, tracemalloc
from pathlib import Path
from s3msd.data.loading import load_dataset

load_dataset(sys.argv[1], Path("cache"))  # Warm up, to exclude the imports.
tracemalloc.start()
posts = load_dataset(sys.argv[1], Path("cache")).posts
print(len(posts), tracemalloc.get_traced_memory()[1])
"""


# A JSON document is parsed at once: its text takes 4x the file size, and its posts 1x.
@pytest.mark.parametrize(
    ("name", "max_ratio"), [("p.csv", 5), ("p.tsv", 5), ("p.jsonl", 5), ("p.json", 5.5)]
)
def test_load_dataset_limits_peak_memory(name, max_ratio):
    """Measure in a subprocess, because tracemalloc would count the threads of other tests."""
    rows = [{"image": "a", "text": f"{index} {'so very nice ' * 150}"} for index in range(2000)]
    rows[0]["text"] = "😀"  # One non-BMP character makes a Python string use 4 bytes per character.
    table = pd.DataFrame(rows)
    if "json" in name:
        table.to_json(name, orient="records", lines=name == "p.jsonl", force_ascii=False)
    else:
        table.to_csv(name, sep="\t" if name == "p.tsv" else ",", index=False)
    post_count, peak_bytes = map(
        int, subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, name]).split()
    )
    assert post_count == len(rows)
    assert peak_bytes < max_ratio * Path(name).stat().st_size


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_load_dataset_reports_unquoted_carriage_return(line_end, delimiter):
    lines = ["image,label,text", "images/a.png,1,lovely\rweather", "images/b.png,0,plain", ""]
    Path("posts.csv").write_text(line_end.join(lines).replace(",", delimiter), newline="")
    with pytest.raises(InputError, match=r"posts\.csv, line \d: a carriage return"):
        load_dataset("posts.csv", Path("cache"))


def test_check_suggests_other_label_column(capsys):
    write_image("a.png")
    Path("posts.csv").write_text("image,text,target,humour\na.png,x,2,1\na.png,y,1,0\n")
    main(["check", "posts.csv"])
    assert "--column label=NAME" in capsys.readouterr().err
