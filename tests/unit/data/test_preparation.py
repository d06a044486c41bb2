from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from s3msd.data import preparation
from s3msd.data.loading import LoadedDataset, SkippedRow
from s3msd.data.sources import DatasetSource
from s3msd.pipeline.preflight import check_detector
from s3msd.records import Post, filter_split
from s3msd.utils.errors import InputError
from support.factories import build_config, import_notebook_definitions


def make_post(post_id, split=None, label=0, text="", digest=None):
    return Post(str(post_id), split, text, label, "a.png", digest or f"image {post_id}")


POSTS = [make_post(index, label=int(index < 30)) for index in range(100)]


def count_labels(posts):
    return Counter((post.split, post.label) for post in posts)


def count_split_overlaps(posts):
    return import_notebook_definitions("06_gather").count_split_overlaps(posts)


def test_assign_splits_is_stratified_seeded_and_order_independent():
    assigned = preparation.assign_splits(POSTS, 0.2, seed=0)
    assert count_labels(assigned) == {
        **{("train", 1): 18, ("valid", 1): 6, ("test", 1): 6},
        **{("train", 0): 42, ("valid", 0): 14, ("test", 0): 14},
    }
    assert assigned == preparation.assign_splits(POSTS[::-1], 0.2, seed=0)[::-1]
    assert assigned != preparation.assign_splits(POSTS, 0.2, seed=1)


def test_assign_splits_keeps_existing_test_split():
    posts = [
        replace(post, split="test" if index % 10 == 0 else "train")
        for index, post in enumerate(POSTS)
    ]
    assigned = preparation.assign_splits(posts, 0.1, seed=0)
    assert filter_split(assigned, "test") == filter_split(posts, "test")
    assert len(filter_split(assigned, "valid")) == 9


def test_subsample_split_keeps_class_ratio_and_other_splits():
    assigned = preparation.assign_splits(POSTS, 0.2, seed=0)
    subsampled = preparation.subsample_split(assigned, "train", 10, seed=0)
    assert count_labels(subsampled) == dict(count_labels(assigned)) | {
        ("train", 1): 3,
        ("train", 0): 7,
    }


def test_find_overlaps_matches_image_id_and_caption():
    train = [
        make_post("a", "train", digest="shared"),
        make_post("t", "train", text="thanks a lot", digest="other"),
        make_post("v", "train", digest="same id only"),
        make_post("c", "train", text="What a LOVELY day!"),
        make_post("d", "train", text="thanks a lot"),
        make_post("s", "train", digest="another"),
    ]
    held_out = [
        make_post("v", "valid", digest="shared"),
        make_post("t", "test", text="thanks a lot"),
        make_post("s", "shift", text="what a lovely day"),
    ]
    assert {
        post.id: reason for post, reason in preparation.find_leaked_posts(train + held_out).items()
    } == {
        "a": "same picture as valid post v",
        "t": "same id and caption as test post t",
        "c": "same caption as shift post s",
    }


@pytest.mark.parametrize(
    ("train_caption", "test_caption", "is_duplicate"),
    [
        ("今天的天气真是太好了", "今天的天气，真是太好了！", True),
        ("なんて素晴らしい天気だ", "なんて素晴らしい天気だ", True),
        ("วันนี้อากาศดีมากจริงๆ", "วันนี้อากาศดีมากจริงๆ", True),
        ("ＷＨＡＴ a lovely day ❤️", "what a lovely day", True),
        ("今天的天气真是太好了", "今天的天气真是太差了", False),
        ("आज मेरा दिन अच्छा है", "आज मेरी दीन अच्छी है", False),
        ("谢谢", "谢谢", False),
    ],
)
def test_find_overlaps_matches_captions_in_any_script(train_caption, test_caption, is_duplicate):
    posts = [make_post(1, "train", text=train_caption), make_post(2, "test", text=test_caption)]
    assert bool(preparation.find_leaked_posts(posts)) == is_duplicate


def test_find_overlaps_matches_only_global_ids():
    ids = ["862902619928506373", "7", "images/train/0001.jpg"]
    train_posts, test_posts = (
        [make_post(post_id, split, digest=f"{split} {post_id}") for post_id in ids]
        for split in ("train", "test")
    )
    assert preparation.find_leaked_posts(train_posts, test_posts, "d") == {
        train_posts[0]: f"same id as test post {ids[0]}, in d"
    }


def test_count_split_overlaps_counts_duplicate_posts():
    posts = [
        make_post(index, split, digest=digest)
        for index, (split, digest) in enumerate(
            zip(["valid"] * 3 + ["test", "shift"], "aabac", strict=True)
        )
    ]
    assert count_split_overlaps(posts).to_numpy().tolist() == [
        ["valid", "test", 2],
        ["valid", "shift", 0],
        ["test", "shift", 0],
    ]


def test_assign_splits_groups_equal_captions():
    posts = [
        make_post(index, label=index % 2, text=f"this is caption {index // 8}")
        for index in range(400)
    ]
    assigned = preparation.assign_splits(posts, 0.2, seed=0)
    assert preparation.find_leaked_posts(assigned) == {}
    assert count_split_overlaps(assigned)["posts"].sum() == 0
    assert [len(filter_split(assigned, name)) for name in ("valid", "test")] == pytest.approx(
        [80, 80], abs=8
    )


def test_assign_splits_keeps_large_and_pinned_groups_in_train():
    large_group = [
        make_post(index, "train", index % 2, "all say the same") for index in range(100, 140)
    ]
    test_duplicates = [
        replace(post, split="test", id=f"duplicate {post.id}") for post in POSTS[::2]
    ]
    assigned = preparation.assign_splits(POSTS + large_group + test_duplicates, 0.2, seed=0)
    assert set(large_group) <= set(assigned)
    assert len(filter_split(assigned, "valid")) == 28
    assert count_split_overlaps(assigned)["posts"].sum() == 0


def test_assign_splits_rejects_single_group_unless_overlap_allowed():
    posts = [
        make_post(index, None, index % 2, f"this is caption {index // 4}", f"p{index % 23}")
        for index in range(100)
    ]
    with pytest.raises(
        InputError, match=r"No valid or test split can be sampled.*link 100 of them"
    ):
        preparation.assign_splits(posts, 0.2, seed=0)
    preparation.check_splits(preparation.assign_splits(posts, 0.2, seed=0, group_by_caption=False))


def test_drop_unlabeled_does_not_count_unlabeled_split():
    posts = [
        *POSTS[:19],
        make_post("blank", label=None),
        *(make_post(index, "test", None) for index in range(50)),
    ]
    dataset = LoadedDataset(
        DatasetSource("table", Path("d"), {}), posts, locations={(None, "blank"): "row 21"}
    )
    labeled = preparation.drop_unlabeled(dataset, 0.05)
    assert (labeled.posts, [row.reason[:28] for row in labeled.skipped]) == (
        POSTS[:19],
        ["row 21: the row has no label"],
    )
    with pytest.raises(InputError, match="1 of 20 rows"):
        preparation.drop_unlabeled(dataset, 0.01)


@pytest.mark.parametrize(
    ("layout", "row_count", "expected"),
    [("MMSD2.0", 24635, True), ("MMSD2.0", 1600, False), ("table", 24635, False)],
)
def test_is_mmsd2_checks_layout_and_row_count(layout, row_count, expected):
    assert (
        preparation.is_mmsd2(
            LoadedDataset(DatasetSource(layout, Path(), {}), POSTS[:1] * row_count)
        )
        == expected
    )


def test_truncate_captions_changes_only_long_captions():
    posts = preparation.truncate_captions([make_post(1, text="😀" * 9), make_post(2, text="ok")], 4)
    assert [post.text for post in posts] == ["😀" * 4, "ok"]


def test_check_skipped_lists_reasons_above_limit():
    dataset = LoadedDataset(
        DatasetSource("table", Path("d"), {}), POSTS[:9], [SkippedRow("x", "row 4: no image")]
    )
    preparation.check_skipped(dataset, 0.1)
    with pytest.raises(InputError, match=r"(?s)1 of 10 rows.*data\.max_skipped.*row 4: no image"):
        preparation.check_skipped(dataset, 0.05)


def test_check_splits_rejects_single_class_training_split():
    with pytest.raises(InputError, match='18 "yes" and 0 "no"'):
        preparation.check_splits(preparation.assign_splits(POSTS[:30], 0.2, seed=0))


def test_check_detector_rejects_supplied_boxes_when_absent():
    posts = preparation.assign_splits(POSTS, 0.2, seed=0)
    with pytest.raises(InputError, match=r"Set focus\.detector to `local`"):
        check_detector(posts, build_config())
    runs = {"iterated": [{"method": "star", "seed": 0}]}
    check_detector(posts, build_config(runs=runs, export={"method": "star"}))


def test_assign_splits_groups_equal_images():
    posts = [
        make_post(index, label=index % 2, digest=f"template {index // 5}") for index in range(100)
    ]
    assigned = preparation.assign_splits(posts, 0.2, seed=0)
    assert preparation.find_leaked_posts(assigned) == {}
    assert 50 <= len(filter_split(assigned, "train")) <= 60


def test_assign_splits_needs_three_posts_per_class():
    assigned = preparation.assign_splits(
        [make_post(index, label=index % 2) for index in range(6)], 0.45, seed=0
    )
    assert list(count_labels(assigned).values()) == [1] * 6


@pytest.mark.parametrize("split", ["valid", "test", "shift"])
def test_check_splits_rejects_held_out_split_with_one_class(split):
    posts = [
        make_post(f"{name}{label}", name, label) for name in preparation.SPLITS for label in (0, 1)
    ]
    preparation.check_splits(posts)
    with pytest.raises(InputError, match=f'The {split} split has no "yes" post'):
        preparation.check_splits([post for post in posts if (post.split, post.label) != (split, 1)])
