import json
import runpy
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from s3msd.data import preparation
from s3msd.data.loading import load_dataset
from s3msd.pipeline.fingerprints import compute_fingerprint
from s3msd.records import filter_split
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_file
from s3msd.utils.images import load_image
from support.factories import ROOT, SHARED_DATA, build_config, requires_shared_data, write_image

LARGE_ID = 862902619928506373
"""Above 2^53, so conversion to float would change it."""


def load_valid_dataset(source):
    dataset = load_dataset(str(source), Path("cache"))
    assert dataset.skipped == []
    return dataset


def load_rows(source):
    return [
        (post.id, post.split, post.text, post.label) for post in load_valid_dataset(source).posts
    ]


def write_file(path, content, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content), encoding)


def test_mmsd2_keeps_large_ids_and_reports_unofficial_counts():
    splits = ["train", "valid", "test"]
    for index, split in enumerate(splits):
        write_file(
            f"d/text_json_final/{split}.json",
            [{"image_id": LARGE_ID + index, "text": "x", "label": 1}],
        )
        write_image(f"d/dataset_image/{LARGE_ID + index}.jpg")
    assert load_rows("d") == [
        (str(LARGE_ID + index), split, "x", 1) for index, split in enumerate(splits)
    ]
    assert (
        "has 1 positive and 0 negative posts; MMSD2.0 has 9576 and 10240"
        in (preparation.compare_official_counts(load_valid_dataset("d"))[0])
    )


@pytest.mark.parametrize("name", ["reddit_test.json", "test.json"])
def test_redeval_loads_as_test_split(name):
    write_file(f"d/{name}", [{"image_id": "ab1", "text": "x", "label": 0}])
    write_image("d/images/ab1.jpg")
    assert load_rows("d") == [("ab1", "test", "x", 0)]


def test_more_reads_headerless_tables_and_unquotes_captions():
    write_file("d/train_df.tsv", "1_2\t'so\u0085fast'\tit is slow.\n")
    write_file("d/val_df.tsv", "3\tit's 'fine' too\tit is not.\n")
    write_image("d/images/1_2.jpg")
    write_image("d/images/3.jpg")
    assert load_rows("d") == [
        ("1_2", "train", "so\u0085fast", 1),
        ("3", "valid", "it's 'fine' too", 1),
    ]
    assert load_valid_dataset("d").posts[0].explanation == "it is slow."


def test_met_meme_joins_tables_and_filters_by_split_file():
    write_file("d/E_text.csv", 'file_name,text,,\nm (1).jpg,"I’m\n好",,\nm (2).jpg,,,\n', "gb18030")
    write_file("d/label_E.csv", "file_name,metaphor occurrence,,\nm (2).jpg,0,,\nm (1).jpg,1,,\n")
    write_image("d/Eimages/m (1).jpg")
    write_image("d/Eimages/m (2).jpg")
    assert load_rows("d") == [("m (1).jpg", None, "I’m\n好", 1), ("m (2).jpg", None, "", 0)]
    write_file("d/split.csv", "file_name,split\nm (2).jpg,val\n")
    assert load_rows("d") == [("m (2).jpg", "valid", "", 0)]


def test_hub_dataset_loads_by_name_or_from_local_copy(monkeypatch):
    image = {"bytes": write_image("a.jpg").read_bytes(), "path": "a.jpg"}
    for config in ("mmsd-v1", "mmsd-v2"):
        Path("copy", config).mkdir(parents=True)
        for index, split in enumerate(["train", "validation", "test"]):
            table = pa.Table.from_pylist(
                [{"image": image, "text": config, "label": 1, "id": str(index)}]
            )
            pq.write_table(table, f"copy/{config}/{split}-00000-of-00001.parquet")
    download_calls = []
    monkeypatch.setattr(
        "s3msd.utils.hub.snapshot_download",
        lambda name, **options: download_calls.append((name, options)) or "copy",
    )

    expected = [
        (str(index), split, "mmsd-v2", 1) for index, split in enumerate(["train", "valid", "test"])
    ]
    assert load_rows("coderchen01/MMSD2.0@abc") == load_rows("copy") == expected
    assert load_valid_dataset("copy").posts[0].digest == hash_file(Path("a.jpg"))
    ((name, options),) = download_calls
    assert (name, options["repo_type"], options["revision"]) == (
        "coderchen01/MMSD2.0",
        "dataset",
        "abc",
    )
    assert options["allow_patterns"] == ["mmsd-v2/*.parquet"]


def test_resolve_dataset_does_not_query_hub_for_mistyped_path():
    Path("data").mkdir()
    with pytest.raises(InputError, match="data/twets does not exist"):
        load_valid_dataset("data/twets")


@pytest.mark.parametrize(("table", "prefix"), [("tables/p.csv", "../"), ("p.csv", "")])
def test_data_fingerprint_covers_only_table_and_referenced_images(table, prefix):
    write_file(table, f"image,text\n{prefix}photos/x/a.png,one\n{prefix}b.png,two\n")
    write_image("photos/x/a.png")
    write_image("b.png")
    params = build_config(data={"path": table})
    fingerprints = [compute_fingerprint("data", params)]
    for edit in (
        lambda: write_image("photos/x/a.png", seed=1),
        lambda: write_image("b.png", seed=2),
        lambda: write_file(table, Path(table).read_text().replace("one", "uno")),
    ):
        edit()
        assert compute_fingerprint("data", params) not in fingerprints
        fingerprints.append(compute_fingerprint("data", params))
    write_image("photos/x/unused.png")
    Path(table).touch()
    Path("b.png").touch()
    assert compute_fingerprint("data", params) == fingerprints[-1]


@requires_shared_data
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tweets", {"train": (1000, 500), "valid": (200, 100), "test": (400, 200)}),
        ("tweets_shift", {"test": (116, 58)}),
        ("more", {"train": (2983, 2983), "valid": (175, 175), "test": (352, 352)}),
        ("met_meme", {"train": (999, 280), "valid": (199, 46), "test": (400, 115)}),
    ],
)
def test_real_datasets_have_expected_sizes(name, expected):
    table = preparation.compute_split_statistics(load_valid_dataset(SHARED_DATA / name).posts)
    assert {split: (row.total, row.positive) for split, row in table.iterrows()} == expected


@pytest.mark.slow
@requires_shared_data
def test_find_overlaps_detects_test_tweets_in_more():
    more_posts = preparation.select_training_references(load_valid_dataset(SHARED_DATA / "more"))
    for name, expected in {"tweets": 116, "tweets_shift": 36}.items():
        other = load_valid_dataset(SHARED_DATA / name)
        overlap_ids = {
            post.id
            for post in preparation.find_leaked_posts(more_posts, filter_split(other.posts, "test"))
        }
        assert (
            len(overlap_ids & {post.id for post in filter_split(other.posts, "test")}) == expected
        )


def test_make_scenes_reproduces_committed_table():
    Path("scenes").mkdir()
    runpy.run_path(shutil.copy(ROOT / "data/make_scenes.py", "make.py"), run_name="__main__")
    assert Path("scenes/scenes.csv").read_text() == (ROOT / "data/scenes/scenes.csv").read_text()


def test_make_sarcnet_removes_label_leaks(monkeypatch):
    lines = [
        "Text,Imagepath,Text_label,Image_label,Multi_label",
        "Lovely #rain today httpsbit.ly3K the Irony!#sarcasm #mood ,{}1.jpg,1,0,1",
        "真是好天气,{}2.jpg,1,1,1",
    ]
    for split in ("Train", "Val", "Test"):
        write_image(f"download/Image/{split}1.jpg", size=(800, 400))
        text = "\n".join(line.format(split) for line in lines)
        Path(f"download/SarcNet{split}.csv").write_text(text, encoding="gb18030")
    monkeypatch.setattr("sys.argv", ["make.py", "download"])
    runpy.run_path(shutil.copy(ROOT / "data/make_sarcnet.py", "make.py"), run_name="__main__")

    posts = load_valid_dataset("sarcnet_english/posts.csv").posts
    assert {post.split: post.id for post in posts} == {
        "train": "Train1",
        "valid": "Val1",
        "test": "Test1",
    }
    assert {(post.text, post.label, post.choices) for post in posts} == {
        ("Lovely #rain today the !", 1, ("sincere", "sarcastic"))
    }
    assert load_image(posts[0].picture).size == (384, 192)


def test_scenes_requires_both_modalities_and_holds_out_captions():
    posts = load_valid_dataset(ROOT / "data/scenes").posts
    assert preparation.find_leaked_posts(posts) == {}

    def strip_prefix(post):
        return post.text.split(", ")[-1].lower()

    def compute_best_accuracy(split_posts, key):
        counts = Counter((key(post), post.label) for post in split_posts)
        return sum(
            max(counts[value, 0], counts[value, 1]) for value in set(map(key, split_posts))
        ) / len(split_posts)

    train, test, shift = (filter_split(posts, split) for split in ("train", "test", "shift"))
    assert not set(map(strip_prefix, train)) & set(map(strip_prefix, test + shift))
    assert compute_best_accuracy(test, lambda post: post.choices[1]) == 0.75
    assert compute_best_accuracy(test, lambda post: post.digest) == 0.875
    assert all(post.label == (post.choices == ("unpleasant", "positive")) for post in posts)

    def get_drawings(split_posts):
        return {post.objects[0].label for post in split_posts}

    def get_words(split_posts):
        return {word for post in split_posts for word in strip_prefix(post).strip(".").split()}

    valid = filter_split(posts, "valid")
    assert get_drawings(test) < get_drawings(train)
    assert (
        len(get_drawings(posts))
        == sum(len(get_drawings(part)) for part in (train, valid, shift))
        == 88
    )
    assert all(get_words([post]) - get_words(train + valid + test) for post in shift)

    def compute_sarcastic_fraction(split_posts):
        labels = [post.label for post in split_posts if post.text.startswith(("Wow", "Well"))]
        return sum(labels) / len(labels)

    assert (
        compute_sarcastic_fraction(train)
        > 0.75
        > 0.25
        > max(map(compute_sarcastic_fraction, (valid, shift)))
    )


def test_custom_table_with_more_file_name_keeps_labels():
    write_file("d/test_df.tsv", "image\ttext\tlabel\na.jpg\tx\t0\n")
    write_file("d/val.csv", "image,text,label,split\na.jpg,y,1,\n")
    write_image("d/a.jpg")
    assert [row[1:] for row in load_rows("d")] == [("valid", "y", 1), ("test", "x", 0)]


def test_met_meme_skips_duplicate_and_unmatched_rows():
    write_file("d/E_text.csv", "file_name,text\na.jpg,one\na.jpg,two\nb.jpg,three\n")
    write_file("d/label_E.csv", "file_name,metaphor occurrence\na.jpg,1\n")
    write_image("d/Eimages/a.jpg")
    dataset = load_dataset("d", Path("cache"))
    assert [(post.id, post.text) for post in dataset.posts] == [("a.jpg", "one")]
    assert [row.reason for row in dataset.skipped] == [
        "d/E_text.csv, row 3: duplicate of row 2; remove one",
        "d/E_text.csv, row 4: the post has no row in label_E.csv; add one",
    ]


def write_custom_tables(*names):
    """Write tables whose caption column name is not an alias."""
    for index, name in enumerate(names):
        write_file(f"d/{name}", f"image,body,label\nimages/{index}.png,post {index},1\n")
        write_image(f"d/images/{index}.png", index)


def test_load_dataset_reads_validate_table_and_ignores_submission():
    write_custom_tables("my_train.csv", "my_validate.csv", "my_test.csv")
    write_file("d/sample_submission.csv", "id,label\n2,0\n")
    posts = load_dataset("d", Path("cache"), {"text": "body"}).posts
    assert [post.split for post in posts] == ["train", "valid", "test"]


@pytest.mark.parametrize(
    "names",
    [
        ["train.csv", "test.csv", "holdout.csv"],
        ["train.csv", "test.csv", "holdout.tsv"],
        ["train.csv", "test.csv", "val.txt"],
        ["train.csv", "test.csv", "more/val.csv"],
        ["posts.csv", "official/test.csv"],
    ],
)
def test_load_dataset_rejects_unread_table_of_posts(names):
    write_custom_tables(*names)
    with pytest.raises(InputError, match=f"{names[-1]} also contains posts"):
        load_dataset("d", Path("cache"), {"text": "body"})


@pytest.mark.parametrize("source", ["d", "d/posts.csv"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("splits/test_ids.txt", "a1\r\na2\r\n"),
        ("test.txt", "images/a1.png 0\nimages/a2.png 0\n"),
        ("meta/splits.json", {"train": ["a0", "a1"], "test": ["a2"]}),
    ],
)
def test_load_dataset_rejects_id_list_splits(source, name, content):
    write_file("d/posts.csv", "id,text,label\na0,x,0\na1,y,0\na2,z,0\n")
    for index in range(3):
        write_image(f"d/images/a{index}.png", index)
    write_file("d/test_notes.txt", "Post a1 looks odd, so ask about it.")
    assert len(load_rows(source)) == 3
    write_file(f"d/{name}", content)
    with pytest.raises(InputError, match=f"lists of ids, which are not read: d/{name}. Add"):
        load_valid_dataset(source)


def test_load_dataset_suggests_subdirectory_with_tables():
    write_custom_tables("annotations/train.csv", "annotations/test.csv")
    with pytest.raises(InputError, match=r"d/annotations does\..* d as data\.pictures"):
        load_valid_dataset("d")
    dataset = load_dataset("d/annotations", Path("cache"), {"text": "body"}, image_directory="d")
    assert len(dataset.posts) == 2


def test_load_dataset_reads_json_in_txt_file():
    write_file("d/a.txt", json.dumps([{"image": "0.png", "text": "x", "label": 1}], indent=1))
    write_image("d/0.png")
    assert load_rows("d/a.txt") == [("0.png", None, "x", 1)]


@pytest.mark.parametrize("column", ["image", "id"])
def test_post_id_omits_absolute_path(column):
    inside, outside = (
        write_image("d/images/a.png").absolute(),
        write_image("private/b.png", 1).absolute(),
    )
    write_file("d/posts.csv", f"{column},text,label\n{inside},x,1\n{outside},y,0\n")
    assert [row[0] for row in load_rows("d/posts.csv")] == ["images/a.png", "b.png"]


@pytest.mark.parametrize("name", ["posts.csv", "posts.jsonl"])
def test_read_lines_rejects_oversized_line(name):
    write_file(name, "image,text\n" + "x" * 20_000_001)
    with pytest.raises(InputError, match=f"{name}, line 2: the line is over the limit"):
        load_valid_dataset(name)


def write_split_directories(names):
    for seed, name in enumerate(names):
        write_image(f"set/{name}/images/0.png", seed)
        Path(f"set/{name}/posts.csv").write_text(f"image,text,label\nimages/0.png,{name},1\n")


def test_load_dataset_reads_directory_per_split():
    write_split_directories(["train", "dev", "test"])
    assert {(post.split, post.text, post.picture) for post in load_valid_dataset("set").posts} == {
        (split, name, f"set/{name}/images/0.png")
        for split, name in [("train", "train"), ("valid", "dev"), ("test", "test")]
    }


def test_load_dataset_lists_tables_of_unknown_directories():
    write_split_directories(["train", "extra"])
    with pytest.raises(InputError, match=r"set/extra/posts\.csv, set/train/posts\.csv"):
        load_valid_dataset("set")
