"""Each post resolves to the correct image, for any directory layout and column name."""

import shutil
from pathlib import Path

import pytest

from s3msd.cli import main
from s3msd.data.loading import load_avoided_posts, load_dataset, load_run_dataset
from s3msd.utils.errors import InputError
from support.factories import SHARED_DATA, build_config, requires_shared_data, write_image


def write_dataset(tables, image_paths):
    for name, text in tables.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(text)
    for seed, name in enumerate(image_paths):
        write_image(Path("d", name), seed)


def load_image_paths(source="d", **options):
    posts = load_dataset(source, Path("cache"), **options).posts
    return [str(Path(post.picture).relative_to("d")) for post in posts]


@pytest.mark.parametrize(
    "table",
    [
        "Id,Img_Name,text\n1,2.jpg,x\n2,1.jpg,y",
        "id,image,text\n1,2,x\n2,1,y",
        "url,fname,text\nhttps://example.org/1.jpg,2.jpg,x\nhttps://example.org/2.jpg,1.jpg,y",
        "image,saved,text\nhttps://example.org/1.jpg,2.jpg,x\nhttps://example.org/2.jpg,1.jpg,y",
        "id,image,text\n2,https://example.org/1.jpg,x\n1,https://example.org/2.jpg,y",
        "id,uploaded as,text\n2,DSC_1.jpg,x\n1,DSC_2.jpg,y",
        "meme,likes,text\n2,1,x\n1,1,y",
        ",meme,text\n1,2,x\n2,1,y",
        "image,thumbnail,text\n2.jpg,1.jpg,x\n1.jpg,2.jpg,y",
        "image,text\nd/some/where/2.jpg,x\nwhere/1.jpg,y",
    ],
)
def test_detect_column_selects_column_of_file_names(table):
    write_dataset({"p.csv": table}, ["some/where/1.jpg", "some/where/2.jpg", ".hidden/1.jpg"])
    assert load_image_paths() == ["some/where/2.jpg", "some/where/1.jpg"]


@pytest.mark.parametrize("cells", ["1.jpg,2.jpg,x\n2.jpg,1.jpg,y", "1,2,x\n2,1,y"])
def test_detect_column_rejects_ambiguous_columns(cells):
    write_dataset({"p.csv": f"id,other,text\n{cells}"}, ["a/1.jpg", "a/2.jpg"])
    with pytest.raises(InputError, match=r"column could be 'id' or 'other'.*columns\.picture"):
        load_image_paths()
    assert load_image_paths(columns={"picture": "other"}) == ["a/2.jpg", "a/1.jpg"]


def test_resolve_image_rejects_ambiguous_directories():
    write_dataset({"p.csv": "image,text\n1.jpg,x"}, ["images/1.jpg", "masks/1.jpg"])
    with pytest.raises(
        InputError, match=r"row 2: .*d/images/1.jpg or d/masks/1.jpg.*data\.pictures"
    ):
        load_image_paths()
    assert load_image_paths(image_directory="d/masks") == ["masks/1.jpg"]


def test_resolve_image_uses_only_matching_split_directory():
    tables = dict.fromkeys(["MyCorpusTrain.csv", "MyCorpusVal.csv"], "Id,text\n1,x\n2,y\n3,z")
    files = [f"all/train_images/{index}.jpg" for index in "123"] + [
        f"all/val/{index}.jpg" for index in "12"
    ]
    write_dataset(tables, files)
    assert load_image_paths() == files


def test_resolve_image_rejects_tie_with_conflicting_splits():
    write_dataset(
        {"training_data.csv": "image,text,split\n1.jpg,x,test"}, ["train/1.jpg", "test/1.jpg"]
    )
    with pytest.raises(InputError, match="could be"):
        load_image_paths()


def test_resolve_image_matches_directory_of_foreign_path():
    rows = "".join(f"/set/{name}.jpg,x\n" for name in ("yes/7", "yes/8", "renamed/7"))
    write_dataset({"p.csv": f"image,text\n{rows}"}, ["no/7.jpg", "yes/8.jpg"])
    assert load_image_paths() == ["yes/8.jpg", "no/7.jpg"]


def test_mapped_label_is_optional_only_in_test_table():
    write_dataset({"train.csv": "image,text,y\n1,x,1", "test.csv": "image,text\n1,z"}, ["1.jpg"])
    assert [post.label for post in load_dataset("d", Path(), {"label": "y"}).posts] == [1, None]
    with pytest.raises(InputError, match=r"train\.csv has no label column named 'z'"):
        load_image_paths(columns={"label": "z"})


def test_resolve_image_allows_train_directory_for_valid_split():
    write_dataset(
        {"train.csv": "image,text\n1,x", "val.csv": "image,text\n2,y"},
        ["train/1.jpg", "train/2.jpg"],
    )
    assert load_image_paths() == ["train/1.jpg", "train/2.jpg"]


def test_check_reports_missing_images_once(capsys):
    rows = "".join(f"{index}.png,x\n" for index in range(50))
    write_dataset({"tables/p.csv": f"image_name,text\n{rows}"}, ["Labelled/0.png"])
    assert main(["check", "d/tables/p.csv"]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n"), "data.pictures" in output.err) == ("", 1, True)
    assert main(["check", "d/tables/p.csv", "--pictures", "d/Labelled"]) == 0
    assert "and 29 more" in capsys.readouterr().out


def test_image_directory_applies_only_to_main_root():
    tables = dict.fromkeys(["t/a.csv", "t/b.csv", "other/c.csv"], "image,text\n1.jpg,x")
    write_dataset(tables, ["photos/1.jpg", "other/images/1.jpg"])
    data = build_config(data={"path": "d/t/a.csv", "pictures": "d/photos"}).data
    image_paths = [load_run_dataset(f"d/{name}", Path(), data).posts[0].picture for name in tables]
    assert image_paths == ["d/photos/1.jpg", "d/photos/1.jpg", "d/other/images/1.jpg"]


def test_file_index_visits_symlinked_directory_once():
    write_dataset({"p.csv": "image,text\n1,x"}, ["../disk/1.jpg"])
    Path("d/images").symlink_to("../disk")
    Path("disk/loop").symlink_to("../d")
    assert load_image_paths() == ["images/1.jpg"]


def test_load_dataset_ignores_only_tables_without_posts():
    tables = {"train.csv": "image,text,label\n1.jpg,x,1", "test.csv": "image,text\n2.jpg,y"}
    write_dataset(
        tables | {"sample_submission.csv": "image,label\n2.jpg,0"}, ["a/1.jpg", "b/2.jpg"]
    )
    assert load_image_paths() == ["a/1.jpg", "b/2.jpg"]
    shutil.copy("d/train.csv", "d/extra.csv")
    with pytest.raises(InputError, match=r"extra\.csv also contains posts"):
        load_image_paths()


def test_load_avoided_posts_needs_no_split_label_or_image():
    table = "id,body,label\n1,x,odd\n2,y,1"
    write_dataset({"train.csv": table.replace("y,1", "z,1"), "test.csv": table}, ["1.jpg"])
    data = build_config(data={"columns": {"text": "body", "label": "verdict"}}).data
    for source in ("d/test.csv", "d"):
        avoided = load_avoided_posts(source, Path("cache"), data)
        assert [(post.text, post.picture) for post in avoided] == [("x", "d/1.jpg"), ("y", "")]
    Path("d/test.csv").unlink()
    with pytest.raises(InputError, match="only training posts"):
        load_avoided_posts("d", Path("cache"), data)


@requires_shared_data
def test_load_dataset_reads_original_sarcnet():
    source = str(SHARED_DATA / "sarcnet_full")
    dataset = load_dataset(source, Path("cache"), {"label": "Multi_label"})
    assert (len(dataset.posts), len(dataset.skipped)) == (3334, 1)
    first = dataset.posts[0]
    assert (first.split, first.label, first.picture) == ("train", 1, f"{source}/Image/1.jpg")
    assert {table.encoding for table in dataset.tables.values()} == {"gb18030"}
